// Small helpers. Names and paths reach the document only as text, never as markup.

const $ = id => document.getElementById(id);
const number = value => value.toLocaleString('en');
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? '' : 's'}`;
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const range = (start, end) =>
  Array.from({length: Math.max(0, end - start)}, (_, step) => start + step);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A screen reader would announce a text again if it were written again.
function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Nodes that stay keep their focus and their pictures, and a click on them is not cut short.
function fill(parent, children) {
  const same =
    children.length === parent.children.length &&
    children.every((c, i) => c === parent.children[i]);
  if (!same) parent.replaceChildren(...children);
}

function notify(text, bad = false) {
  clearTimeout(notify.timer);
  Object.assign($('notice'), {textContent: text, className: bad ? 'bad' : ''});
  notify.timer = setTimeout(() => write($('notice'), ''), bad ? 12000 : 4000);
}

// The second click of a double-click would answer an image that the user has not seen.
const once = action => event => event.detail < 2 && action();

// What this tab remembers over a reload. The page also works where the browser keeps nothing.
const tab = {
  get(key) {
    try {
      return JSON.parse(sessionStorage.getItem(`${data.key} ${key}`));
    } catch {
      return null;
    }
  },
  set(key, value) {
    try {
      sessionStorage.setItem(`${data.key} ${key}`, JSON.stringify(value));
    } catch {}
  },
};
