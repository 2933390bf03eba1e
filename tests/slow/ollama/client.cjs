// Does with Ollama's JavaScript client what test_clients.py does with the others, and prints what it got.

const { Ollama } = require("ollama");

async function main({ host, names, options, questions, tool, weather, schema, image }) {
  const client = new Ollama({ host });
  const asking = (model, content, more) => ({ model, messages: [{ role: "user", content, ...more }], options });
  const got = { pieces: [] };
  for await (const part of await client.chat({ ...asking(names.thinker, questions.chat), stream: true, think: false })) {
    got.pieces.push(part.message.content);
  }
  const loop = { ...asking(names.thinker, questions.tool), tools: [tool], think: true };
  const { message } = await client.chat(loop);
  got.thought = message.thinking;
  got.calls = message.tool_calls.map((call) => [call.function.name, call.function.arguments]);
  loop.messages.push(message, { role: "tool", tool_name: got.calls[0][0], content: weather });
  got.answer = (await client.chat(loop)).message.content;
  got.formatted = JSON.parse((await client.chat({ ...asking(names.thinker, questions.chat), format: schema, think: false })).message.content);
  got.seen = (await client.chat(asking(names.seer, questions.image, { images: [image] }))).message.content;
  got.vectors = (await client.embed({ model: names.embedder, input: questions.texts })).embeddings;
  console.log(JSON.stringify(got));
}

main(JSON.parse(process.argv[2]));
