# The names in the manual of commit 6bccdf9: docs/commands.md, python.md and cli.md. Never take one out.
flags:
  every command:
    --model --encoder --base-url --device --dtype --trust-remote-code --seed --encoding --skip-bad --compile
    --cuda-graphs --json --quiet --config
  compile-skill:
    --out --system-file --tools --examples --outcomes --teacher --max-bytes --pin --signatures --rounds --dry-run
    --prompts --train-reader --prune --min-fidelity --keys --steps --batch-size --max-prompts --held-out-prompts
    --reply-tokens --learning-rate --form --team-steps --team --roles --latent-steps --role-tokens --realign
    --system-once --framing --force --check --stamp --depfile
  encode-docs:
    --out --prune --scope --chunk-tokens --query-prompt --document-prompt --batch-size --force --check --stamp --depfile
  build-memorilla:
    --out --qa --from --min-gain --soft-tokens --variant --cosine-weight --shortlist --warm-steps --steps --batch-size
    --learning-rate --held-out --written-questions --answer-tokens --train-on-scoped --env --group --turns --force
    --check --stamp --depfile
  route:
    --out --keep-all --scope --many --keep-both --profile --int8 --router --small --retain --storage-penalty
    --escalation-penalty --min-labels --audit --batch-size --force --check --stamp --depfile
  consolidate:
    --general --max-harm --epochs --min-steps --learning-rate --rank --batch-size --force --check --stamp --depfile
  extract-guidelines:
    --out --no-model --mine --whole-episodes --dry-run --outcomes --held-out --review --redact --hold --prune --merge
    --per-episode --min-guidelines --min-yield --max-calls --offline --context-tokens --reply-tokens --retries
    --concurrency --force --check --stamp --depfile
  train-romem:
    --out --variant --rounds --episodes --rollouts --strength --held-out-tasks --epochs --learning-rate --batch-size
    --max-minutes --dry-run --pool --pool-memory --answer-tokens --max-calls --force --check --stamp --depfile
  ask:
    --input --trace --skills --skill --as-text --docs --memorilla --mode --passages --memory-tokens --shortlist
    --token-price --system --max-new-tokens --temperature --batch-size --allow-model-mismatch --guidelines --facts
    --as-of --max-facts --fact-floor --max-skills --context-budget --no-adapter --tools --tool-choice --system-file
    --max-turns --reranker --scope --all-scopes --where --select --budget --core --core-tasks --picks --floor --team
    --roles --latent-steps --role-tokens --realign --system-once --framing
  chat:
    --remember --skills --skill --as-text --docs --memorilla --mode --passages --memory-tokens --shortlist --token-price
    --system --max-new-tokens --temperature --batch-size --allow-model-mismatch --guidelines --facts --as-of --max-facts
    --fact-floor --max-skills --context-budget --no-adapter --tools --tool-choice --system-file --max-turns --reranker
    --scope --all-scopes --where --select --budget --core --core-tasks --picks --floor --team --roles --latent-steps
    --role-tokens --realign --system-once --framing
  serve:
    --host --port --context-only --max-body --max-queue --remember --writable --skills --skill --as-text --docs
    --memorilla --mode --passages --memory-tokens --shortlist --token-price --system --max-new-tokens --temperature
    --batch-size --allow-model-mismatch --guidelines --facts --as-of --max-facts --fact-floor --max-skills
    --context-budget --no-adapter --tools --tool-choice --system-file --max-turns --reranker --scope --all-scopes
    --where --select --budget --core --core-tasks --picks --floor --team --roles --latent-steps --role-tokens --realign
    --system-once --framing
  mcp:
    --docs --facts --guidelines --romem --bank --read-only --hold --reranker --scope --all-scopes --where --select
    --budget --core --core-tasks --picks --floor
  search:
    --input --top -k --word-weight --exact --allow-model-mismatch --reranker --scope --all-scopes --where
  deliver:
    --repo --select --budget --core --core-tasks --picks --floor
  romem:
    --as --description --pool --input --top -k --question --observation --action --scope --all-scopes --where
  eval:
    --input --min-gain --max-loss --baseline --report --controls-only --no-steps-control --romem --judge --skills
    --skill --as-text --docs --memorilla --mode --passages --memory-tokens --shortlist --token-price --system
    --max-new-tokens --temperature --batch-size --allow-model-mismatch --guidelines --facts --as-of --max-facts
    --fact-floor --max-skills --context-budget --no-adapter --tools --tool-choice --system-file --max-turns --reranker
    --scope --all-scopes --where --select --budget --core --core-tasks --picks --floor --team --roles --latent-steps
    --role-tokens --realign --system-once --framing --pool --pool-memory --answer-tokens --max-calls
  export:
    --format --out --skill --min-fidelity --max-bytes --steps --batch-size --max-prompts --reply-tokens --min-tasks
    --repo --all --check --force
  export-prompt:
    --input --skills --skill --as-text --docs --memorilla --mode --passages --memory-tokens --shortlist --token-price
    --system --max-new-tokens --temperature --batch-size --allow-model-mismatch --guidelines --facts --as-of --max-facts
    --fact-floor --max-skills --context-budget --no-adapter --tools --tool-choice --system-file --max-turns --reranker
    --scope --all-scopes --where --select --budget --core --core-tasks --picks --floor
  mine-skills:
    --out --attempts --candidates --held-out-share --alpha --writer --single --system --max-new-tokens --temperature
    --batch-size --team --roles --latent-steps --role-tokens --realign --system-once --framing --force --check --stamp
    --depfile
  evolve:
    --out --epochs --stamp --depfile --hold --redact --generator --timeout --system --max-new-tokens --batch-size
    --select --budget --core --core-tasks --picks --floor --max-calls --offline --context-tokens --reply-tokens
    --retries --concurrency
  calibrate:
    --input --drop --generator --timeout --system --max-new-tokens --batch-size --select --budget --core --core-tasks
    --picks --floor
  review:
    --approve --pin --reject --text --trigger --pending
  feedback:
    --helpful --harmful --run
  diff:
    --exit-code
  import-playbook:
    --out --hold
  history:
    --scope
  rollback: ""
  migrate:
    --router --small --retain --storage-penalty --escalation-penalty --min-labels --audit --batch-size
  init:
    --kind
  inspect:
    --records --ids --fact --scope
  verify: ""
  merge:
    --out --prune --force --check --stamp --depfile
  forget:
    --scope
  cache:
    --clear
  doctor: ""
keywords:
  every build:
    model encoder base_url device dtype trust_remote_code seed encoding skip_bad compile cuda_graphs progress
  compile_skill:
    sources out system_file tools examples outcomes teacher max_bytes pin signatures rounds dry_run prompts train_reader
    prune min_fidelity keys steps batch_size max_prompts held_out_prompts reply_tokens learning_rate form team_steps
    team roles latent_steps role_tokens realign system_once framing force check stamp depfile
  encode_docs:
    paths out prune scope chunk_tokens query_prompt document_prompt batch_size force check stamp depfile
  build_memorilla:
    store out qa from_ min_gain soft_tokens variant cosine_weight shortlist warm_steps steps batch_size learning_rate
    held_out written_questions answer_tokens train_on_scoped env group turns force check stamp depfile
  route:
    sources out keep_all scope many keep_both profile int8 router small retain storage_penalty escalation_penalty
    min_labels audit batch_size force check stamp depfile
  consolidate:
    store general max_harm epochs min_steps learning_rate rank batch_size force check stamp depfile
  extract_guidelines:
    logs out no_model mine whole_episodes dry_run outcomes held_out review redact hold prune merge per_episode
    min_guidelines min_yield max_calls offline context_tokens reply_tokens retries concurrency force check stamp depfile
  train_romem:
    tasks out variant rounds episodes rollouts strength held_out_tasks epochs learning_rate batch_size max_minutes
    dry_run pool pool_memory answer_tokens max_calls force check stamp depfile
  evaluate:
    input min_gain max_loss baseline report controls_only no_steps_control romem judge skills skill as_text docs
    memorilla mode passages memory_tokens shortlist token_price system max_new_tokens temperature batch_size
    allow_model_mismatch guidelines facts as_of max_facts fact_floor max_skills context_budget no_adapter tools
    tool_choice system_file max_turns reranker scope all_scopes where select budget core core_tasks picks floor team
    roles latent_steps role_tokens realign system_once framing pool pool_memory answer_tokens max_calls
  load:
    skills skill as_text docs memorilla mode passages memory_tokens shortlist token_price system max_new_tokens
    temperature batch_size allow_model_mismatch guidelines facts as_of max_facts fact_floor max_skills context_budget
    no_adapter tools tool_choice system_file max_turns reranker scope all_scopes where select budget core core_tasks
    picks floor team roles latent_steps role_tokens realign system_once framing
  load.close: ""
  load.ask:
    question on_text
  load.ask_all: ""
  attach:
    model tokenizer library skill system allow_model_mismatch
  Memory:
    path model base_url encoder reranker device dtype int8
  Memory.close: ""
  Memory.add:
    messages scope id date metadata valid_until profile keep_both
  Memory.search:
    query scope count where as_of
  Memory.context:
    messages scope budget
  Memory.list: ""
  Memory.forget: ""
keys:
  compile-skill:
    skills name path bytes fidelity status uncompiled pruned skipped stale seconds memory_bytes prompts sizes
  mine-skills:
    status skills name path before after fixed broken tasks p rejected solved pairs held_out skipped
  encode-docs:
    added updated unchanged removed chunks encoded skipped stale
  build-memorilla:
    path parameters bytes status held_out control score interval ignores_documents has_chooser scoped_data trained_on
    skipped gain gain_interval
  search:
    id query hits text score source cosine title scope metadata linked
  merge:
    kind added updated unchanged removed guidelines new_episodes retracted stale
  forget:
    removed ids in_weights revived still_said
  route:
    facts non_write write_new write_update escalated probed audited audit_mistakes superseded replaced unsure turns
    left_out added new_turns written dropped unread problem router seconds skipped stored ledger stale unrouted
  consolidate:
    status trained replayed unprobed evicted examined restored harm stored ledger version adapter stale
  rollback:
    version restored stored skipped
  history:
    history id scope source text place label decided_by reason valid_from valid_until supersedes superseded_by probe
  extract-guidelines:
    episodes tool_calls successes failures unknown infrastructure formats duplicates held_out cut_texts withheld skipped
    new_episodes retracted guidelines added held conflicts stale model_calls estimated_calls estimated_tokens unfinished
    extractions episode source compared_with calls left_out shortened kept rejected problem moments
  evolve:
    attempts successes done held_out applied rejected unfinished guidelines model_calls skipped
  import-playbook:
    bullets added known redacted guidelines skipped
  review:
    guidelines excerpts warnings
  feedback:
    guidelines id helpful harmful
  deliver:
    text tokens guidelines dropped reasons
  calibrate:
    model tasks best trials settings score interval tokens guidelines id text fixed broken dropped
  export:
    id text type trigger cause support tasks helpful harmful status pinned origin tool repos trouble conflicts variants
    sources file line step quote episode task outcome path guidelines changed fitting reason place statement
  diff:
    added removed changed
  train-romem:
    path status gain best_round rounds round mean_gain draw_rate layouts lessons shrunk_to held_out model_calls skipped
    tasks estimated_calls
  ask:
    id question answer skill sources prompt_tokens new_tokens truncated seconds skills citations mode tool_calls
    compiled trace
  export-prompt:
    model prompt prompt_embeds max_tokens temperature
  init:
    path files
  eval:
    conditions score interval tokens memory_tokens seconds new_tokens followed correct repetition truncated unavailable
    failed_gates skipped questions questions_hash
  inspect:
    records
  verify:
    ok files problems warnings
  cache:
    path entries bytes limit freed
  doctor:
    device versions faiss cache fixes
  romem:
    id text writer invented layout total entries question observation action note scope
