# What log lines mean; docs/doctor.md explains the keys. For each `contains`, the first rule whose
# `pattern` matches counts. Named groups become figures. SIZE stands for an amount of memory.
rules:
  # The course of a job
  - {role: prelude, contains: ["Loading checkpoint shards", "Loading weights", "Setting ds_accelerator", "Detected kernel version", "using world size", "amdgpu.ids"]}
  - {role: start, contains: ["* Running training *", "[before the start of training step]"]}
  - {role: start, contains: "steps    ", pattern: '^steps    (?<steps>[\d,]+) of '}
  - {role: job, contains: ["JobId=", "JOB_ID=", "JOBID=", "Job ID: "], pattern: '(?:JobId=|JOB_?ID=|Job ID: )(?<job>\d+)', figures: ['(?<chain>^chain) ']}
  - {role: fact, contains: ["TimeLimit=", "#SBATCH --time="], pattern: '(?:TimeLimit|--time)=(?<limit>[\d:-]+)'}
  - {role: fact, contains: "Total optimization steps", pattern: '= (?<steps>[\d,]+)'}
  - {role: fact, contains: "output_dir=", pattern: 'output_dir=[''"]?(?<output_dir>[^\s,''"]+)'}
  - {role: fact, contains: ["Invalidate trace cache", "_moe\"", "\"mixtral\""], pattern: '(?<sparse>moe|mixtral|Invalidate)'}
  - {role: step, contains: "iteration ", pattern: 'iteration +(?<step>\d+)/ *(?<steps>\d+) \|',
     figures: ['time per iteration \((?:ms\): (?<milliseconds>[\d.]+)|s\): (?<seconds>[\d.]+))', 'lm[ _]loss: (?<loss>\S+)', 'nan iterations: +(?<nans>[1-9]\d*)']}
  - {role: step, contains: " tokens/s  ETA", pattern: 'step (?<step>\d+)/(?<steps>\d+)  loss (?<loss>\S+) .* ETA (?<eta>\w+)'}
  - {role: loss, contains: ["'loss': ", "\"loss\": "], pattern: '\{[''"]loss[''"]: [''"]?(?<loss>[\w.+-]+)', figures: ['grad_norm[''"]: [''"]?(?:tensor\()?(?<norm>[\w.+-]+)']}
  - {role: saved, contains: ["Saving model checkpoint to", "saved checkpoint"], pattern: '(?<checkpoint>checkpoint-(?<step>\d+))|from iteration +(?<step>\d+)|at iteration +(?<step>\d+)'}
  - {role: resumed, contains: ["Loading model from", "resuming from", "Resuming from", "esuming training", "Attempting to resume", "Checkpoint detected"], pattern: '(?<checkpoint>checkpoint-(?<step>\d+))|Resum|resum'}
  - {role: resumed, contains: "training from global step", pattern: 'step (?<step>\d+)'}
  - {role: resumed, contains: ["successfully loaded checkpoint", " loading checkpoint from", "loading distributed checkpoint", "Loading checkpoint from"], pattern: '(?:at iteration +|global_step)(?<step>\d+)'}
  - {role: resumed, contains: ["_load_optimizer_and_scheduler", "in _load_from_checkpoint", "deepspeed_load_checkpoint", "in load_checkpoint", "in load_state", "in _load_zero_checkpoint"], pattern: 'File "(?!.*(?:modeling_utils|big_modeling|utils/modeling|modules/module)\.py).*, in (?:_load_optimizer_and_scheduler|_load_from_checkpoint|deepspeed_load_checkpoint|load_checkpoint|_load_zero_checkpoint|load_state|load_state_dict)\s*$'}
  - {role: evaluating, contains: ["* Running Evaluation *", "* Running Prediction *", ", in evaluat", ", in _evaluate", ", in prediction_step", "Evaluating iter"]}
  - {role: evaluated, contains: ["'eval_loss'", "validation loss at"]}
  - {role: finished, contains: ["'train_runtime'", "Training completed", "[after training is done]", "the run is finished", " is already finished", " steps to a loss of"]}
  - {role: paused, contains: ["firn: stopped", "chain    paused", "exiting program after", "[exiting program"]}

  # Slurm
  - {cause: node-failure, contains: "Node failure on", pattern: 'error: Node failure on (?<failed_node>\S+)'}
  - {cause: node-failure, contains: "DUE TO NODE FAILURE", pattern: '\*\*\* (?:JOB|STEP) (?<job>\d+)'}
  - {cause: time-limit, contains: "DUE TO TIME LIMIT", pattern: '\*\*\* (?:JOB|STEP) (?<job>\d+)'}
  - {cause: time-limit, contains: "job killed: walltime", pattern: 'PBS: job killed'}
  - {cause: preempted, contains: ["DUE TO PREEMPTION", "DUE TO JOB REQUEUE"], pattern: '\*\*\* (?:JOB|STEP) (?<job>\d+)'}
  - {role: cancelled, contains: " CANCELLED AT ", pattern: '\*\*\* (?:JOB|STEP) (?<job>\d+).* CANCELLED AT \S+ (?:\*\*\*|DUE to SIGNAL)'}
  - {cause: host-oom, outlasts_ending: true, contains: ["oom_kill event", "oom-kill event"], pattern: 'Detected (?<oom_kill_events>\d+) oom'}
  - {cause: host-oom, outlasts_ending: true, contains: ": Out Of Memory", pattern: 'srun: error: (?<node>\S+): tasks? '}
  - {cause: host-oom, outlasts_ending: true, contains: ["exceeded memory limit", "Exceeded job memory limit", "Exceeded step memory limit"], pattern: 'slurmstepd|error:'}
  - {cause: host-oom, contains: ["DefaultCPUAllocator: ", "Out of memory: Killed process"]}
  - {cause: host-oom, contains: ["MemoryError", "Cannot allocate memory", "std::bad_alloc"], pattern: '(?:^|\s)(?:MemoryError\b|\S*_ArrayMemoryError:|OSError: \[Errno 12\]|what\(\): +std::bad_alloc|RuntimeError: unable to mmap)'}
  - {cause: host-oom, contains: ["insufficient shared memory", "out of shared memory"], fix: 'The data loader has filled /dev/shm. Use fewer workers, or give the job or its container more shared memory.'}
  - {cause: host-oom, probable: true, contains: ["return code = -9", "exitcode: -9", "exitcode  : -9", "Signal 9 (SIGKILL)", "Signals.SIGKILL: 9", "killed by signal: Killed", "on signal 9 (Killed)", "terminated with signal SIGKILL"], figures: ['(?<return_code>-9)']}
  - {cause: host-oom, probable: true, contains: [" Killed ", ": Killed"], pattern: 'line \d+: +\d+ Killed |srun: error: (?<node>\S+): tasks? \S+ Killed'}

  # Device memory; the figures decide which kind it is.
  - {cause: oom-pressure, contains: "ried to allocate", pattern: '(?:CUDA|HIP|XPU|NPU) out of memory\. +Tried to allocate (?<request>SIZE|more)',
     figures: ['GPU (?<gpu>\d+)', '\[rank(?<rank>\d+)\]', 'total capac\w+ of (?<total>SIZE)|(?<total>SIZE) total capacity', '(?<free>SIZE) (?:is )?free', '(?<allowed>SIZE) allowed',
               '(?<allocated>SIZE) (?:is allocated by|already allocated)', '(?<private_pools>SIZE) allocated in private', '(?<unallocated>SIZE) is reserved by PyTorch but',
               '(?<reserved>SIZE) reserved in total', '(?<cached>SIZE) cached']}
  - {cause: oom-pressure, contains: ["error: out of memory", "'out of memory'", "_STATUS_ALLOC_FAILED", "OUT_OF_DEVICE_MEMORY", "HSA_STATUS_ERROR_OUT_OF_RESOURCES", "OutOfMemoryError: ", "preemptively rejected"], pattern: 'Error\b|WARN|ERROR'}

  # Files
  - {cause: kernel-cache, contains: ["SQLite database", "sqlite_db.cpp", "miopenStatusInternalError", "open database file", "MIOpen Error", "MIOpen(HIP): Error"], pattern: '(?i)(?<cache>miopen).*(?:sqlite|database|InternalError|\.ukdb|\.ufdb|lock|cache|filesystem)',
     fix: 'Set MIOPEN_USER_DB_PATH and MIOPEN_CUSTOM_CACHE_DIR to a folder on the node, such as /tmp/$USER-miopen-$SLURM_JOB_ID, and remove the old cache.'}
  - {cause: disk-quota, contains: ["Disk quota exceeded", "No space left on device"], pattern: '(?:\[Errno \d+\]|Error\b.*|error.*|firn: .*|: cannot .*:) ?(?:Disk quota exceeded|No space left on device)', figures: ['(?:exceeded|device): \x27(?<path>[^\x27]+)', '(?:Errno|os error|code:) (?<errno>\d+)']}
  - {cause: disk-quota, contains: ["Not enough disk space", "QuotaExceeded", "kind: StorageFull"], pattern: 'Error'}
  - {cause: kernel-cache, contains: ["triton/cache", "torch_extensions", "torchinductor_"], pattern: '(?:FileNotFoundError|OSError|ImportError|FileExistsError|PermissionError): (?!.*(?:quota|No space)).*(?<cache>triton|torch_extensions|torchinductor)'}
  - {cause: disk-quota, probable: true, contains: ["PytorchStreamWriter failed", "unexpected pos ", "basic_ios::clear: iostream error"], pattern: 'Error|what\(\)'}
  - {cause: checkpoint-corrupt, contains: ["PytorchStreamReader failed", "while deserializing header", "pickle data was truncated", "invalid load key", "EOFError: Ran out of input", "unexpected EOF, expected", "File is not a zip file", "invalid header or archive is corrupted", "Invalid metadata file"]}
  - {cause: checkpoint-corrupt, contains: ["FileNotFoundError", "No such file or directory"], pattern: 'Error: .*[''" ](?:\S*/)?(?<checkpoint>(?:checkpoint-|global_step|iter_)\d+)/(?<missing>[^''"\s]+)'}
  - {cause: checkpoint-corrupt, contains: "copying a param with shape", pattern: 'shape torch.Size\((?<saved_shape>\[0\])\).*torch.Size\((?<model_shape>\[.*?\])\)',
     fix: 'Its tensors are empty: they were saved under ZeRO-3 without being gathered. Set stage3_gather_16bit_weights_on_model_save and save on all ranks, or rebuild them with zero_to_fp32.py.'}
  - {cause: checkpoint-mismatch, contains: "copying a param with shape", pattern: 'lora_A.*?Size\(\[(?<saved_rank>\d+), (\d+)\]\).*Size\(\[(?<current_rank>\d+), \2\]\)', fix: 'Give LoRA the rank that the adapter was saved with, or start in a new output folder.'}
  - {cause: checkpoint-mismatch, contains: "copying a param with shape", pattern: 'Size\((?<saved_shape>\[.*?\])\).*Size\((?<model_shape>\[.*?\])\)'}
  - {cause: checkpoint-mismatch, contains: "used a DP world size", pattern: 'size of (?<saved_ranks>\d+) but the current world size is (?<ranks>\d+)', fix: 'Resume on as many ranks as saved it, or convert it with ds_to_universal.py.'}
  - {cause: checkpoint-mismatch, contains: ["Missing key(s) in state_dict", "Unexpected key(s) in state_dict", "match the size of optimizer's group", "different number of parameter groups", "value from checkpoint (", "Missing key in checkpoint", "lobal shape mismatch", "Size mismatch between saved", "and checkpointvalue"]}
  - {cause: no-checkpoint, contains: ["No valid checkpoint found in", "find a valid checkpoint at", "find a checkpoint index"], pattern: 'Error: (?:No valid .*\((?<directory>[^{]*)\)|Can''t .* (?:at|in) (?<directory>[^{\s]+))'}
  - {cause: no-checkpoint, contains: "exit-on-missing-checkpoint' set"}
  - {cause: no-checkpoint, probable: true, goes_on: true, contains: ["Unable to find latest file at", "could not find the metadata file"], pattern: '(?:file at|metadata file) (?<directory>[^\s,]+)'}

  # Ranks
  - {cause: network-setup, contains: ["ddress already in use", "EADDRINUSE"], pattern: 'Error', figures: ['(?:port: |:)(?<port>\d{4,5})(?= \(errno|, )', '(?:errno|code): -?(?<errno>\d+)'],
     fix: 'Another job on the node has that port. Derive MASTER_PORT from the job id, and start only one launcher a node.'}
  - {cause: network-setup, at_start: true, contains: "client socket has", pattern: 'timed out after (?<timeout_ms>\d+)|failed to connect to any', figures: ['\((?<master>[^,()]+), (?<port>\d+)\)'],
     fix: 'Nothing answers at that address. Set MASTER_ADDR to the first node of $SLURM_JOB_NODELIST, and check that its rank 0 started.'}
  - {cause: network-setup, at_start: true, contains: ["RendezvousTimeoutError", "RendezvousConnectionError", "waiting for clients", "Timed out initializing process group", "connectFullMesh failed", "no socket interface found", "Unable to find address for", "ncclSystemError", "ncclInternalError", "ncclInvalidUsage", "ncclRemoteError", "Duplicate GPU detected", "retrieving ncclUniqueId", "DistNetworkError", "DistStoreError", "MASTER_ADDR expected", "MPI_Init", "MPI connects"], pattern: 'Error|error|WARN|firn: '}
  - {cause: collective-timeout, contains: "caught collective operation timeout", figures: ['OpType=(?<op>\w+)', 'SeqNum=(?<seq>\d+)', 'Timeout\(ms\)=(?<timeout_ms>\d+)', '\[Rank (?<rank>\d+)\]']}
  - {cause: collective-timeout, contains: "Timed out waiting", pattern: 'waiting (?<timeout_ms>\d+)ms for'}
  - {cause: collective-timeout, contains: ["failed to pass monitoredBarrier", "timed out in monitoredBarrier", "watchdog got stuck", "Heartbeat monitor timed out", "stalled: the others timed out"]}
  - {role: peer_lost, contains: ["Connection closed by peer", "Connection reset by peer", "ncclRemoteError", "ncclSystemError", "Broken pipe", "ChildFailedError", "DistBackendError", "SignalException", "Exited with exit code", "exits with return code", "failed (exitcode", "CalledProcessError"], pattern: 'Error|error|ERROR|Exception|failed'}

  # Numbers
  - {role: overflow, contains: "OVERFLOW!", pattern: 'loss scale: (?<scale>[\d.]+)(?:, reducing to (?<next>[\d.]+))?'}
  - {cause: loss-diverged, contains: ["loss scale already at minimum", "Minimum loss scale reached"], pattern: '(?:Exception|Error): '}
  - {cause: loss-diverged, contains: ["found NaN in local", "found Inf in local", "Unexpected result nan", "Unexpected result inf", "is non-finite", "returned nan values"], pattern: 'Error|ERROR', figures: ['Rank (?<rank>\d+)', '[Nn]ode:? (?<node>[\w.-]+)']}

  # Kernels
  - {cause: expandable-segments-inactive, contains: "expandable_segments not supported"}
  - {cause: flash-attention-inactive, ends_job: true, contains: ["has been toggled on", "No module named 'flash_attn", "flash_attn_2_cuda", "FlashAttention only supports", "does not support Flash Attention", "FlashAttention is not installed"], pattern: '(?:Import|ModuleNotFound|Runtime|Value|Assertion)Error: [^{]*$'}
  - {cause: flash-attention-inactive, contains: ["fast path is not available", "falling back to its reference PyTorch"], fix: 'The linear-attention layers run in plain PyTorch. Install flash-linear-attention and causal-conv1d; flash-attn does not help here.'}
  - {cause: flash-attention-inactive, contains: ["not compiled with flash attention", "lash attention kernel not used", "Flash Efficient attention on Current AMD GPU is still", "Flash attention support on", "ttention 2 installation seems to be broken", "`flash-attention` package not found", "not running the flash-attention implementation", "Selected backend = UnfusedDotProductAttention"]}

  # firn's own words
  - {cause: oom-pressure, contains: "does not fit in memory", pattern: 'firn: .*needs (?:at least )?(?<needs>SIZE)', fix: 'firn plan, with the same run file and the site, names the cheapest change that fits.'}
  - {cause: loss-diverged, contains: "is not finite at step", pattern: 'firn: .* at step (?<step>\d+)'}
  - {cause: checkpoint-mismatch, contains: "can't go on with these changes"}
  - {cause: checkpoint-corrupt, contains: " damaged", pattern: '^firn: .*checkpoint'}
  - {cause: host-oom, probable: true, contains: "ended without a word"}
  - {cause: restart-from-zero, contains: "starting again from step 0", fix: 'The job before ended before its first checkpoint. Lower save_interval.'}
  - {cause: unknown, contains: "firn: ", pattern: '^(?:\d+: )?firn: (?!stopped|the command ended|the chain stops|building|installing)', fix: 'Do as the quoted line says.'}

  # Any other exception or crash
  - {role: traceback, contains: "Traceback (most recent call last)"}
  - {role: harmless_traceback, contains: ["Exception ignored in", "--- Logging error ---"]}
  - {role: exception, contains: ["Error: ", "Exception: "], pattern: '^(?:\S+: +|\[rank\d+\]: ?){0,2}[\w.]*(?:Error|Exception): '}
  - {cause: unknown, contains: ["Segmentation fault", "Memory access fault by GPU", "Bus error", "command not found"], pattern: 'srun: error|line \d+:|Fatal Python|by GPU|Caught signal'}

# What a job script, without its comments, gets wrong. `unless` clears it.
scripts:
  - {cause: restart-from-zero, pattern: '(?i)(?:out(?:put)?[_-]?(?:dir|path)|save[_-]?(?:dir|path)|--save|ckpt\w*|checkpoint[_-]?(?:dir|path)|run[_-]?dir|\bOUT)[= ]+\S*(?:SLURM_JOB_?ID|\$\(date)',
     summary: 'The output folder changes with each job, so a later job would start from step 0.', fix: 'Give all jobs of a run one folder.'}
  - {cause: no-checkpoint, pattern: '--save[_-]strategy[= ]+[''"]?no\b', summary: 'The job saves no checkpoint, so any interruption loses all.', fix: 'Save by steps, within one job''s reach.'}
  - {cause: time-limit, pattern: '#SBATCH +--signal=B:', unless: '\btrap\b|\bexec +(?:srun|\S*firn)',
     summary: 'The warning signal goes to a shell that has no trap, which kills the job.', fix: 'Drop B: so that srun''s tasks get it, or use exec srun.'}
  - {cause: time-limit, pattern: '#SBATCH +--signal=B:', unless: '(?m)&\s*$|\bexec +(?:srun|\S*firn)|\A(?![\s\S]*\btrap\b)',
     summary: 'A trap never runs while the command is in the foreground.', fix: 'Start the command with & and wait for it.'}
  - {cause: time-limit, pattern: '#SBATCH +--signal=(?!B:)\S+', unless: '\bsrun\b', summary: 'Slurm sends this warning only to srun''s tasks, and the script has none.', fix: 'Start the command with srun.'}
  - {cause: time-limit, pattern: 'dependency=afterok', summary: 'A job that waits with afterok never starts after one that reached its time limit.', fix: 'Use afterany with singleton, or firn submit.'}
  - {cause: disk-quota, pattern: '--model[_-]name[_-]or[_-]path[= ]+[''"]?[\w-]+/[\w.-]+(?=[''"\s])', unless: 'HF_HOME|HF_HUB_CACHE|TRANSFORMERS_CACHE|XDG_CACHE_HOME|cache[_-]dir',
     summary: 'The model would be downloaded into the home folder, whose quota is often too small.', fix: 'Set HF_HOME to a folder on scratch.'}
  - {cause: disk-quota, pattern: 'HF_HOME=[''"]?(?:~|\$\{?HOME|/home/|/users/)', summary: 'The model cache is in the home folder, whose quota is often too small.', fix: 'Set HF_HOME to a folder on scratch.'}
  - {cause: oom-pressure, pattern: '(?i)--gradient[_-]checkpointing[= ]+[''"]?(?:false|0)|--no[_-]gradient[_-]checkpointing', summary: 'Gradient checkpointing is off, so all activations stay in memory.', fix: 'Turn it on, unless firn plan says that the run fits without.'}
  - {cause: flash-attention-inactive, pattern: 'attn[_-]implementation[= ]+[''"]?eager'}
  - {cause: kernel-cache, pattern: '(?i)rocm|standard-g|small-g|ROCR_VISIBLE', unless: 'MIOPEN_USER_DB_PATH|firn"? +(?:train|job)', summary: 'MIOpen''s cache would lie in the shared home folder, where its locks fail.'}
  - {cause: network-setup, pattern: '(?s)#SBATCH +(?:--nodes[= ]|-N ?)(?!1\b)\d+.*\KMASTER_ADDR=[''"]?(?:localhost|127\.0\.0\.1)', summary: 'Ranks on other nodes can''t reach MASTER_ADDR.', fix: 'Set it to the first node of $SLURM_JOB_NODELIST.'}
  - {cause: loss-diverged, pattern: '(?i)--fp16(?![_\w]|[= ]+false)', summary: 'fp16 overflows easily, and the MI250X flushes its small numbers to zero.', fix: 'Use bf16 where the GPU has it.'}
