// The keyboard, and the start. This script comes last.

function showAll() {
  source.show();
  showGroups();
  showSheet();
  showChoices();
  showViewer();
  tab.set('place', {group: view.group.id, image: framed()?.image, single: view.single});
}

const go = (distance, shift) =>
  shift && !view.single ? extendTo((view.cursor ?? view.start) + distance) : move(distance);

// Only these keys repeat when they are held. The others would act on images that were never seen.
const MOVES = {
  arrowleft: shift => go(-1, shift),
  arrowright: shift => go(1, shift),
  arrowup: shift => go(-layout().columns, shift),
  arrowdown: shift => go(layout().columns, shift),
  pageup: () => turn(-1),
  pagedown: () => turn(1),
};
const KEYS = {
  ...MOVES,
  ...Object.fromEntries([...DIGITS].map((digit, slot) => [digit, () => choose(slot)])),
  ' ': () => toggle(view.cursor),
  enter: shift => (shift ? confirmTheRest() : confirmChosen()),
  delete: clearAnswers,
  backspace: clearAnswers,
  escape: () => selectAll(false),
  a: () => selectAll(true),
  c: () => answer(CANNOT_TELL),
  e: enlarge,
  g: switchMode,
  l: openChooser,
  n: () => stepGroup(1),
  p: () => stepGroup(-1),
  x: () => answer(NONE),
  y: redo,
  z: shift => (shift ? redo() : undo()),
  '?': () => $('keys').showModal(),
  ...source.keys,
};

document.onkeydown = event => {
  const key = event.key.toLowerCase();
  const presses = ['enter', ' '].includes(key) && event.target.matches('button, a');
  if (presses && event.repeat) event.preventDefault();
  const forBrowser = event.altKey || ((event.ctrlKey || event.metaKey) && !'asyz'.includes(key));
  const forDialog = document.querySelector(
    key === 'escape' ? 'dialog[open]' : 'dialog[open]:not(#viewer)',
  );
  if (!Object.hasOwn(KEYS, key) || presses || forBrowser || forDialog) return;
  event.preventDefault();
  if (!event.repeat || key in MOVES) KEYS[key](event.shiftKey);
};

// With the focus on the sheet, Enter confirms, and a screen reader announces the framed image.
const focusSheet = () => document.querySelector('dialog[open]') || $('sheet').focus();
document.onclick = event => event.target.closest('button:not(#menu)') && focusSheet();
document.addEventListener('close', focusSheet, true);
$('help').onclick = KEYS['?'];

source.start();
const resumed = tab.get('place');
openGroup(resumed?.group, resumed?.image);
if (resumed?.group === view.group.id && resumed.single !== view.single) switchMode();
new ResizeObserver(() => {
  frame(view.cursor);
  showAll();
}).observe($('stage'));
focusSheet();
