// The answers of the one-file page, in the browser's storage.
//
// An answer is kept under its picture's fingerprint, as [answer, taught answer, task], so any later
// page of that picture finds it. It holds until a run is taught that or something else.

const ANSWERS = 'adaprompt-review-2-answers';
const keyOf = image => data.fingerprints[image].slice(0, 16);
const isOurs = ([, , task]) => task === data.task;
const fits = ([name]) => data.classes.includes(name);
let remembers = true;

function stored() {
  try {
    return JSON.parse(localStorage.getItem(ANSWERS)) ?? {};
  } catch {
    remembers = false;
    return {};
  }
}

function store(answers) {
  try {
    localStorage.setItem(ANSWERS, JSON.stringify(answers));
  } catch {
    remembers = false;
  }
}

function recall() {
  const answers = stored();
  folder.answers = data.given.map((given, image) => {
    const own = answers[keyOf(image)] ?? [];
    const [name, taught] = own.find(isOurs) ?? own.findLast(fits) ?? [];
    return name !== undefined && (given === null || taught === given) ? name : given;
  });
}

function remember(changes) {
  const answers = stored();
  for (const [image, , after] of changes) {
    const others = (answers[keyOf(image)] ?? []).filter(each => !isOurs(each));
    answers[keyOf(image)] = [...others, [after, data.given[image], data.task]];
  }
  store(answers);
}

// Otherwise an answer would return after the user has taken its row out of the table.
function forgetTaughtAnswers() {
  const answers = stored();
  for (const image of everyImage.filter(i => data.given[i] !== null && keyOf(i) in answers)) {
    const rest = answers[keyOf(image)]?.filter(([name]) => name !== data.given[image]);
    answers[keyOf(image)] = rest?.length ? rest : undefined;
  }
  store(answers);
}
