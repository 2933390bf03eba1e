// Prompts that show drafts at their best, and where they cannot help.

const FUNCTION = `def summarise(sales):
    d = {}
    for sale in sales:
        if sale.refunded:
            continue
        cost = sale.price * sale.quantity
        d[sale.shop] = d.get(sale.shop, 0) + cost
    best = max(d, key=d.get, default=None)
    return {
        "shops": len(d),
        "best_shop": best,
        "revenue": round(sum(d.values()), 2),
    }`;

export const EXAMPLES = [
  {
    label: "Edit a function",
    prompt: `Rename the variable \`d\` to \`totals\`. Return the whole function and nothing else.

\`\`\`python
${FUNCTION}
\`\`\``,
  },
  {
    label: "Extract JSON",
    prompt: `Convert this list to a JSON array of objects with the keys "peak", "country" and "metres". Reply with the JSON only.

Aconcagua, Argentina, 6961
Kilimanjaro, Tanzania, 5895
Mount Kosciuszko, Australia, 2228
Ben Nevis, Scotland, 1345`,
  },
  { label: "Write a story", prompt: "Write a very short story about a clock that runs ahead of time." },
];
