# What can go wrong, in the order in which a cause explains those below it.
# kind: fault ends a job; ending is the scheduler's, and all that follows it is an echo; echo is a
# fault only if nothing else is found; warning lets a job go on.
causes:
  node-failure:
    kind: ending
    summary: A node failed. Time-outs and errors on the other nodes follow from that.
    fix: Resume from the last checkpoint. If the same node fails again, add it to --exclude and tell the site.
  oom-in-eval:
    kind: fault
    summary: The GPU ran out of memory during evaluation.
    fix: Set per_device_eval_batch_size=1, and eval_accumulation_steps=1 or prediction_loss_only=True so that the logits don't pile up on the GPU.
  oom-on-resume:
    kind: fault
    summary: The GPU ran out of memory while resuming, before it took a step.
    fix: Load the checkpoint with map_location="cpu". Else lower the length, or set per_device_eval_batch_size=1.
  oom-foreign-process:
    kind: fault
    summary: The GPU ran out of memory because something outside this process's allocator holds much of it.
    fix: Look for stale processes with nvidia-smi or rocm-smi, and check that each rank selects its own GPU before it loads the model.
  oom-fragmentation:
    kind: fault
    summary: The GPU has enough free memory for the request, but not in one piece.
    fix: Set PYTORCH_ALLOC_CONF=expandable_segments:True (older builds read PYTORCH_CUDA_ALLOC_CONF or PYTORCH_HIP_ALLOC_CONF).
  oom-pressure:
    kind: fault
    summary: The job needs more memory than the device has.
    fix: Check that gradient checkpointing is on; then lower the batch size and raise the accumulation, or lower the length to the data's p99, which helps only with packing or where samples reach it. firn plan says what fits.
  host-oom:
    kind: fault
    summary: The node ran out of main memory, and the system killed a process.
    fix: Ask for more with --mem, use fewer data-loader workers, offload less to the CPU, and save sharded checkpoints instead of gathering them on one rank.
  disk-quota:
    kind: fault
    summary: A write failed, since the disk or its quota of bytes or files is full.
    fix: Free space, set save_total_limit, and put the output and HF_HOME on scratch. Remove the checkpoint that was being written.
  kernel-cache:
    kind: fault
    summary: The ranks share a cache of compiled kernels on a file system that can't take that.
    fix: Give each job a cache on the node, such as MIOPEN_USER_DB_PATH, MIOPEN_CUSTOM_CACHE_DIR, TRITON_CACHE_DIR and TORCH_EXTENSIONS_DIR under /tmp/$SLURM_JOB_ID.
  checkpoint-corrupt:
    kind: fault
    summary: The checkpoint is incomplete or damaged; its job probably ended while saving.
    fix: Move it away and resume from the one before. Keep two or more, and save before the time limit.
  checkpoint-mismatch:
    kind: fault
    summary: The checkpoint was written with another model, adapter or layout than this job has.
    fix: Restore the settings that it was saved with, or start in a new output folder.
  loss-diverged:
    kind: fault
    summary: The loss or its gradient is no longer finite, or has blown up.
    fix: Go back to a checkpoint before it, with a lower learning rate, more warm-up or clipping. Use bf16 instead of fp16.
  restart-from-zero:
    kind: warning
    summary: A later job began at step 0, so the work of the one before is lost.
    fix: Give all jobs one output folder and pass resume_from_checkpoint, with a save_steps that one job reaches. firn submit does this.
  no-checkpoint:
    kind: fault
    summary: The job was told to resume, and found no checkpoint.
    fix: Check the folder's name, and that save_steps is within one job's reach. In a chain's first job, resume only if a checkpoint exists.
  preempted:
    kind: ending
    summary: Slurm took the nodes for another job.
    fix: Resume from the last checkpoint. Save more often, or use a partition without preemption.
  network-setup:
    kind: fault
    summary: The ranks never managed to connect.
    fix: Check that MASTER_ADDR is the job's first node and that NCCL_SOCKET_IFNAME names the fast network. On LUMI, try without NCCL_NET_GDR_LEVEL. NCCL_DEBUG=INFO shows more.
  unknown:
    kind: fault
    summary: The job failed, but the log doesn't decide why.
    fix: Read the quoted line and those before it, also in the other ranks' logs. sacct -j JOB gives Slurm's view.
  collective-timeout:
    kind: echo
    summary: Ranks waited for another until they timed out.
    fix: Find the rank that is missing or in another collective (TORCH_NCCL_TRACE_BUFFER_SIZE=2000 records them). If one rank does long work alone, do that beforehand or raise ddp_timeout.
  time-limit:
    kind: ending
    summary: The job reached its time limit.
    fix: Resume from the last checkpoint. firn submit -- COMMAND runs such a job as a chain.
  eta-exceeds-limit:
    kind: warning
    summary: At its pace, the job will not finish within its time limit.
    fix: Run it as a chain with one output folder and a save_steps that one job reaches (firn submit -- COMMAND), or take more nodes.
  flash-attention-inactive:
    kind: warning
    summary: The fast attention kernel is not in use. Above 2,048 tokens the stored scores dominate memory and time.
    fix: Install a flash-attn that is built for this GPU and PyTorch, or set attn_implementation=sdpa, and check the log again.
  expandable-segments-inactive:
    kind: warning
    summary: This build of PyTorch ignores expandable_segments, so it won't help against fragmentation.
    fix: Use a build that has it (for ROCm, from spring 2026), or try max_split_size_mb:512 and pack samples to one length.
