name: example_file_task
source: {type: example-lines, path: opposites.txt}
schema: {prompt: start, answer: last_word}
corruption: {strategy: resample}
chat_template_mode: off
