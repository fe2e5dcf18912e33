// The source of the one-file page. Its pictures are inside it, and it saves a table as a download.

const pictures = [...document.getElementsByClassName('picture')];
const changed = doubtfulFirst(
  everyImage.filter(i => data.labels[i] !== data.zeroShot[i] && data.given[i] === null),
);
const isUnsaved = image => folder.answers[image] !== data.given[image];
let downloaded = false;

function fixedGroup(name, images, advice, done = images.filter(isAnswered).length) {
  return (
    images.length && {
      id: name,
      name,
      advice,
      tally: tally(done, images.length),
      items: () => images.map(itemOf),
    }
  );
}

// As in the next run, only the answers before the first gap count.
function sampleGroup() {
  const gap = data.sample.findIndex(image => !isAnswered(image));
  const done = gap < 0 ? data.sample.length : gap;
  const later = data.sample.filter(isAnswered).length - done;
  const advice = later
    ? `Image ${gap + 1} has no answer. Until it has, the answers after it do not count.`
    : 'Answer these in order, 10 or more, and the next run tells its accuracy. They are never taught.';
  return fixedGroup('Random sample', data.sample, advice, done);
}

function save() {
  // With the apostrophe, a spreadsheet does not run the cell as a formula.
  const cell = text => `"${text.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
  const line = (path, name, order, fingerprint, isNew) =>
    `${cell(path)},${cell(name)},${order ?? ''},${fingerprint},${isNew ? 'yes' : ''}\r\n`;
  // The next run takes an unknown name for a typing mistake, unless it is marked as new.
  const known = new Set([
    NONE,
    CANNOT_TELL,
    ...data.classes.filter(name => !data.newClasses.includes(name)),
  ]);
  const row = (i, name = folder.answers[i]) =>
    line(data.paths[i], name, orders.get(i), data.fingerprints[i], !known.has(name));
  const orders = new Map(data.sample.map((image, place) => [image, place + 1]));
  const lines = [
    'path,label,sample_order,sha256,new_class\r\n',
    ...data.carried.map(cells => line(...cells)),
    ...everyImage.filter(isAnswered).map(image => row(image)),
  ];
  const href = URL.createObjectURL(new Blob(lines, {type: 'text/csv'}));
  element('a', {href, download: 'labels.csv'}).click();
  downloaded = true; // A page cannot tell whether the browser has saved the file.
  showAll();
}

const source = {
  keys: {s: save},
  classes: () => data.classes,
  groups: () =>
    [
      fixedGroup(
        'Suggested',
        data.suggested,
        'These teach the most. Answer them, save, and run again with --teach labels.csv.',
      ),
      sampleGroup(),
      fixedGroup('Changed by adapting', changed, 'These had another label before adapting.'),
      fixedGroup('Rejected', data.rejected, 'These seem to belong to no class.'),
    ].filter(Boolean),
  picture: image => `data:image/webp;base64,${pictures[image].textContent.split(' ')[2] ?? ''}`,
  prefetch() {},
  remark: ({image}) =>
    data.zeroShot[image] === data.labels[image]
      ? ''
      : `zero-shot: ${data.classes[data.zeroShot[image]]}`,
  ending: () => null,
  isReady: () => true,

  keep(changes) {
    remember(changes);
    downloaded = false;
  },

  checkClass(name) {
    if ([NONE, CANNOT_TELL].map(folded).includes(folded(name))) {
      throw new Error('That answer has its own button.');
    }
    return name;
  },

  show() {
    const answered = everyImage.filter(isAnswered).length;
    const warning = !everyImage.some(isUnsaved)
      ? ''
      : downloaded
        ? '. Check that labels.csv is among your downloads'
        : remembers
          ? ', not yet saved'
          : '. Save before you leave: this browser keeps nothing';
    write($('status'), `${number(answered)} of ${number(everyImage.length)} labelled${warning}`);
    $('save').disabled = !answered;
  },

  start() {
    forgetTaughtAnswers();
    recall();
  },
};

$('save').onclick = save;
// A private window forgets its storage, and a download may fail. The page can notice neither.
onbeforeunload = event => {
  if (everyImage.some(isUnsaved)) event.preventDefault();
};
// Another tab has changed the answers. The next key must not overwrite one of them.
onstorage = ({key}) => {
  if (!remembers || key !== ANSWERS) return;
  recall();
  view.selected = new Set([...view.selected].filter(isOpen));
  if (framed() && !isOpen(view.cursor)) advance(view.cursor);
  showAll();
};
