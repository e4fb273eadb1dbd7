name: pronouns
description: The pronoun that follows a gendered noun. These rows and the two sets of texts are model-written.
source: {type: csv, path: pairs.csv}
schema: {prompt: prompt, answer: answer, corrupted_prompt: corrupted_prompt, corrupted_answer: corrupted_answer}
