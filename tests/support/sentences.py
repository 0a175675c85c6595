"""Two texts to repair a model from, and twenty to score it on."""

SAMPLES = [
    "translate English to German: The house is wonderful, and the garden is in full bloom.",
    "Who painted the ceiling of the chapel?",
]
OTHERS = [
    "Yes",
    "Thank you!",
    "What is 17 times 23?",
    "cola sentence: he go to store yesterday",
    "translate English to French: We missed the last train and had to walk home in the rain.",
    "translate English to Romanian: Where can I buy a ticket?",
    "summarize: The quick brown fox jumps over the lazy dog, then runs 42 miles to New York.",
    "Is this review positive or negative? The soup was cold and the waiter forgot us.",
    "Answer the question. Why does ice float on water?",
    "stsb sentence1: A man is slicing onions. sentence2: A woman plays the flute.",
    "Write a short poem about a lighthouse keeper who is afraid of the dark.",
    "def area(radius): return 3.14159 * radius ** 2",
    "Der Zug nach Hamburg hat heute zwanzig Minuten Verspätung.",
    "Où se trouve la bibliothèque la plus proche ?",
    "ERROR 503: SERVICE UNAVAILABLE. RETRY AFTER 120 SECONDS.",
    "1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144",
    "no no no no no no no no no no no no",
    "... --- ... ??? !!!",
    "Premise: every swan in the park is white. Hypothesis: some swan in the park is black.",
    "summarize: "
    + "The council met on Tuesday to discuss the new bridge, whose cost has doubled. " * 8,
]
