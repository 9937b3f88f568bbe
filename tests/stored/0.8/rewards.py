def length(completions):
    return [len(text) for text in completions]
