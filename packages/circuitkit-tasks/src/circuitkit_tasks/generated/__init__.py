"""Tasks whose rows are generated, from words that suit the tokenizer in use."""
