# A debate small enough for SmolLM2-135M-Instruct under llama-server. The questions in seeds.jsonl
# are model-written.
#   firn synth --dataset_name examples/campaign/seeds.jsonl --roles examples/campaign/roles.yaml \
#       --base_url http://127.0.0.1:8080/v1 --output records.jsonl
# So small a model rambles, so llama-server's grammar holds each answer to one sentence.
advocate:
  model: SmolLM2-135M-Instruct
  user: "{{ prompt }} Give one reason in favour, in one short sentence."
  temperature: 0.5
  max_tokens: 96
  extra:
    grammar: 'root ::= "Yes, because " [^.\n]+ "."'

critic:
  model: SmolLM2-135M-Instruct
  user: "{{ prompt }} Name one drawback, in one short sentence."
  temperature: 0.5
  max_tokens: 96
  extra:
    grammar: 'root ::= "One drawback is " [^.\n]+ "."'

teacher:
  model: SmolLM2-135M-Instruct
  system: You judge debates, and give your verdict in one sentence.
  user: |
    Question: {{ prompt }}
    For: {{ advocate }}
    Against: {{ critic }}
    What is your verdict?
  temperature: 0.5
  max_tokens: 96
  extra:
    grammar: 'root ::= "Verdict: " ("yes" | "no") ", because " [^.\n]+ "."'
