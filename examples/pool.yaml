models:
  - id: google/flan-t5-small
    description: A very small encoder-decoder, tuned on instructions. It gives short answers.
    family: T5
    size: 80M
  - id: google/flan-t5-base
    description: A small encoder-decoder, tuned on instructions. It gives short answers.
    family: T5
    size: 250M
  - id: HuggingFaceTB/SmolLM2-135M-Instruct
    description: A very small decoder-only chat model. It answers in sentences.
    family: SmolLM2
    size: 135M
  - id: ibm-granite/granite-4.0-350m
    description: A small decoder-only chat model, tuned to follow instructions and call tools.
    family: Granite
    size: 350M
