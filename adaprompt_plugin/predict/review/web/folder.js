// The images, with the model's labels and the user's answers. An image is known by its number.
//
// Each kind of page adds a `source`, which has its own groups, the pictures, and a place for
// answers.

const data = JSON.parse($('data').textContent);
const {none: NONE, cannotTell: CANNOT_TELL} = data;
const everyImage = range(0, data.paths.length);
const folder = {
  classes: [...data.classes],
  labels: data.labels.map(label => data.classes[label]),
  percents: data.percents,
  answers: everyImage.map(() => null), // A class's name, NONE, CANNOT_TELL, or null for no answer.
};
const copies = new Map(data.copies.flatMap(images => images.map(image => [image, images])));

const copiesOf = image => copies.get(image) ?? [image];
const isAnswered = image => folder.answers[image] !== null;
const labelOf = image => folder.answers[image] ?? folder.labels[image];
const spoken = label =>
  label === NONE ? 'None of these' : label === CANNOT_TELL ? 'Cannot tell' : label;
const doubtfulFirst = images => images.sort((a, b) => folder.percents[a] - folder.percents[b]);

// A class that the user added lasts as long as an image has it, so undo also removes a mistyped
// one.
function updateClasses() {
  const used = new Set([
    ...source.classes(),
    ...new Set(folder.labels),
    ...new Set(folder.answers),
  ]);
  for (const other of [null, NONE, CANNOT_TELL]) used.delete(other);
  folder.classes = [...new Set([...folder.classes, ...used])].filter(name => used.has(name));
}

// An item keeps the guess that it was made with, so a refit never changes what the user is
// confirming.
const itemOf = image => ({image, guess: folder.labels[image], percent: folder.percents[image]});
