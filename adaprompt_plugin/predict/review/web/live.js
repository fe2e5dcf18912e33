// The source of the live page: the server's questions and its predictions.

const model = {fit: data.fit, loading: false};
let goesOn = false;
let prefetched = [];

const isFinished = () => link.state.progress.reached && !goesOn;
const questions = () =>
  isFinished() ? [] : link.state.questions.filter(item => !isAnswered(item.image));

function receive(state) {
  takeOver(state);
  if (view.group.inOrder) renewQuestions();
  if (state.fit !== model.fit && !model.loading) loadPredictions();
}

// The question in sight stays as it is. Those after it are replaced by the server's latest.
function renewQuestions() {
  const current = framed();
  const stays = item => item === current && !(isFinished() && !outbox.length);
  const kept = view.items.filter(item => isAnswered(item.image) || stays(item));
  view.items = [
    ...kept,
    ...questions().filter(item => !kept.some(each => each.image === item.image)),
  ];
  if (kept.includes(current)) frame(kept.indexOf(current));
  else advance(0);
}

async function loadPredictions() {
  model.loading = true;
  try {
    const {fit, classes, labels, percents} = await ask('predictions');
    Object.assign(folder, {labels: labels.map(label => classes[label]), percents});
    model.fit = fit;
    if (view.group.sought) await renewHunt(view.group.sought);
    if (!view.group.inOrder) renewLaterSheets();
    showAll();
  } catch {} // The next sync reports the trouble, and tries again.
  model.loading = false;
}

// The sheet in sight stays as it is, and so do those before it.
function renewLaterSheets() {
  const end = view.start + sheetSize();
  const kept = view.items.slice(0, end);
  if (kept.length < end) return; // New images would appear on the sheet.
  const shown = new Set(kept.map(item => item.image));
  view.items = [...kept, ...view.group.items().filter(item => !shown.has(item.image))];
}

const source = {
  keys: {r: () => openQuality(), s: () => openResults()},
  classes: () => link.state.classes,
  checkClass: async name => (await ask('class', {name})).name,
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
    ...[...hunts.keys()].map(huntGroup),
  ],
  picture: (image, size) => address(`images/${image}`, `&size=${size}`),
  remark: () => '',

  prefetch(items, single) {
    const load = src =>
      prefetched.find(old => old.getAttribute('src') === src) ?? element('img', {src});
    prefetched = items.map(item => load(source.picture(item.image, single ? 'large' : 'small')));
  },

  ending() {
    if (!view.group.inOrder) return null;
    return isFinished() || link.state.progress.done
      ? verdict()
      : 'The next question is on its way…';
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

  show() {
    showLink();
    showProgress();
    $('finish').hidden = !(view.group.inOrder && (isFinished() || link.state.progress.done));
    $('go-on').hidden = !(view.group.inOrder && isFinished() && link.state.questions.length);
  },

  start() {
    for (const [image, answer] of data.state.changed) folder.answers[image] = answer;
    link.timer = setTimeout(poll, POLL);
  },
};

$('go-on').onclick = () => {
  goesOn = true;
  openGroup('questions');
};
document.onvisibilitychange = poll;
