// Small things that the page remembers. Where storage is blocked or full, a value lasts until the page is left.

function storage(area) {
  return {
    get(name) {
      try {
        return JSON.parse(window[area].getItem(`forerun-${name}`));
      } catch {
        return null;
      }
    },
    set(name, value) {
      try {
        window[area].setItem(`forerun-${name}`, JSON.stringify(value));
      } catch {
        // See above.
      }
    },
  };
}

export const forTab = storage("sessionStorage");
export const forGood = storage("localStorage");
