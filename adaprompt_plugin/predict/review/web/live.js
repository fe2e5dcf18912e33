// The source of the live page: the server's questions, its predictions, and other tabs' answers.

const fromElsewhere = new Map();  // Answers on the server that this page does not show yet.
const hunts = new Map();  // The images that may be of a class, by its name.
const model = {fit: data.fit, loading: false};
let goesOn = false, prefetched = [];

const isFinished = () => link.state.progress.reached && !goesOn;
const questions = () => (isFinished() ? [] : link.state.questions.filter(item => !isAnswered(item.image)));

function receive(state) {
  folder.classes = [...new Set([...folder.classes, ...state.classes])];
  for (const [image, answer] of [...state.changed, ...state.refused]) fromElsewhere.set(image, answer);
  // An image in sight keeps what it shows. If the user then answers it, the server refuses to overwrite.
  const refused = new Set(state.refused.map(([image]) => image));
  catchUp(inSight().flatMap(place => copiesOf(view.items[place].image)).filter(image => !refused.has(image)));
  if (refused.size) {
    const [[image, answer]] = state.refused, stays = answer === null ? 'cleared its answer' : `answered “${spoken(answer)}”`;
    const more = refused.size > 1 ? ` The same goes for ${counted(refused.size - 1, 'other image')}.` : '';
    notify(`Another tab came first to ${data.paths[image]} and ${stays}, which stands.${more}`, true);
  }
  if (view.group.inOrder) renewQuestions();
  if (state.fit !== model.fit && !model.loading) loadPredictions();
}

function catchUp(spared = []) {
  const waiting = new Set([...spared, ...outbox.flat().map(([image]) => image)]);
  for (const [image, answer] of fromElsewhere) {
    if (!waiting.has(image)) folder.answers[image] = answer;
    if (folder.answers[image] === answer) fromElsewhere.delete(image);
  }
}

// The question in sight stays as it is. Those after it are replaced by the server's latest.
function renewQuestions() {
  const current = framed(), stays = item => item === current && !(isFinished() && !outbox.length);
  const kept = view.items.filter(item => isAnswered(item.image) || stays(item));
  view.items = [...kept, ...questions().filter(item => !kept.some(each => each.image === item.image))];
  if (kept.includes(current)) frame(kept.indexOf(current));
  else advance(0);
}

async function loadPredictions() {
  model.loading = true;
  try {
    const {fit, classes, labels, percents} = await ask('predictions');
    folder.classes = [...new Set([...folder.classes, ...classes])];
    const own = classes.map(name => folder.classes.indexOf(name));
    Object.assign(folder, {labels: labels.map(label => own[label]), percents});
    model.fit = fit;
    if (view.group.sought) await renewHunt(view.group.sought);
    showAll();
  } catch {}  // The next sync reports the trouble, and tries again.
  model.loading = false;
}

async function renewHunt(name) {
  hunts.set(name, (await ask('hunt', {name})).images);
  if (view.group.sought !== name) return;
  const kept = view.items.slice(0, view.start + sheetSize()), shown = new Set(kept.map(item => item.image));
  view.items = [...kept, ...hunts.get(name).filter(image => !shown.has(image)).map(itemOf)];
}

const huntGroup = ([name, images]) => ({
  id: `hunt ${name}`,
  name: `More of ${name}`,
  sought: name,
  tally: '',
  advice: 'These have other labels, but are the likeliest to be of this class. Select those that are, and give them the class.',
  items: () => images.map(itemOf),
});

const source = {
  keys: {r: () => openQuality(), s: () => openResults()},
  groups: () => [
    {
      id: 'questions',
      name: 'Questions',
      single: true,
      inOrder: true,
      tally: '',
      advice: link.state.progress.measuring
        ? 'These are drawn at random, to measure how right the labels are.'
        : 'These are the images that teach the model the most.',
      items: questions,
    },
    ...[...hunts].map(huntGroup),
  ],
  picture: (image, size) => address(`images/${image}`, `&size=${size}`),
  remark: () => '',

  prefetch(items, single) {
    const load = src => prefetched.find(old => old.getAttribute('src') === src) ?? element('img', {src});
    prefetched = items.map(item => load(source.picture(item.image, single ? 'large' : 'small')));
  },

  ending() {
    if (!view.group.inOrder) return null;
    return isFinished() || link.state.progress.done ? verdict() : 'The next question is on its way…';
  },

  isReady() {
    if (link.trouble) notify('Nothing can be saved now, so that was not taken as an answer.', true);
    return !link.trouble;
  },

  keep(changes) {
    for (const [image] of changes) fromElsewhere.delete(image);
    outbox.push(changes);
    sync();
  },

  async addClass(name) {
    const kept = (await ask('classes', {name})).name;
    folder.classes = [...new Set([...folder.classes, kept])];
    return kept;
  },

  show() {
    showLink();
    showProgress();
    $('finish').hidden = !(view.group.inOrder && (isFinished() || link.state.progress.done));
    $('go-on').hidden = !(view.group.inOrder && isFinished() && link.state.questions.length);
  },

  start() {
    for (const [image, answer] of data.state.changed) folder.answers[image] = answer;
    link.timer = setTimeout(poll, POLL / 3);
  },
};

$('go-on').onclick = () => {
  goesOn = true;
  openGroup('questions');
};
document.onvisibilitychange = poll;
