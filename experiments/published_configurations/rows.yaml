# The overrides of `ipu-core plan` for each row.
published:
  ViT-B/16 fine-tuning: >-
    experiment=vit_finetune ipu.layers_per_ipu=[3,3,3,3] ipu.optimizer_state=on_chip
  ViT-B/16 pre-training, Adam: >-
    experiment=vit_pretrain ipu.layers_per_ipu=[3,3,3,3] ipu.optimizer_state=on_chip ipu.micro_batch=14
  ViT-B/16 pre-training, LAMB: >-
    experiment=vit_pretrain ipu.layers_per_ipu=[3,3,3,3] ipu.optimizer_state=on_chip optimizer=vit_lamb
    precision.accumulators=float32 ipu.gradient_accumulation=2048
  BERT-base, length 128: >-
    experiment=bert model.layers=12 model.width=768 ipu.layers_per_ipu=[0,4,4,4] ipu.micro_batch=32
    ipu.gradient_accumulation=512 ipu.memory_proportion=0.25
  BERT-base, length 512: >-
    experiment=bert model.layers=12 model.width=768 ipu.layers_per_ipu=[0,4,4,4] data.length=512
    ipu.gradient_accumulation=512 ipu.memory_proportion=0.25
  BERT-large, length 128: >-
    experiment=bert
  BERT-large, length 512: >-
    experiment=bert data.length=512 ipu.micro_batch=2 ipu.memory_proportion=[0.1,0.15,0.15,0.15]
  BERT-large SQuAD, 4 IPUs: >-
    experiment=bert model.head=squad data.length=384 optimizer=adamw ipu.micro_batch=2 ipu.gradient_accumulation=64
  BERT-large SQuAD, 8 IPUs: >-
    experiment=bert model.head=squad data.length=384 optimizer=adamw ipu.micro_batch=4 ipu.gradient_accumulation=32
    ipu.stages=8 ipu.layers_per_ipu=[2,3,3,3,3,3,3,4] ipu.replicas=2 ipu.optimizer_state=on_chip
    ipu.optimizer_sharding=true ipu.memory_proportion=[0.08,0.4,0.4,0.4,0.4,0.4,0.4,0.4]
  BERT-base, `bert_pretrain`: >-
    experiment=bert_pretrain
  GPT-2 small, `gpt2_pretrain`: >-
    experiment=gpt2_pretrain
misjudged: # Graphcore ran these too, but the planner finds them too large.
  GPT-2 medium, length 1024: >-
    experiment=gpt2_pretrain model.layers=24 model.config.n_embd=1024 model.config.n_head=16 ipu.stages=8
    ipu.layers_per_ipu=[0,3,3,3,3,4,4,4] ipu.replicas=2 ipu.gradient_accumulation=4096
    ipu.memory_proportion=[0.3,0.15,0.15,0.15,0.15,0.15,0.15,0.15]
  GPT-2 large, length 512: >-
    experiment=gpt2_pretrain model.layers=36 model.config.n_embd=1280 model.config.n_head=20 ipu.stages=8
    ipu.layers_per_ipu=[1,5,5,5,5,5,5,5] ipu.replicas=2 ipu.gradient_accumulation=4096 data.sequence_length=512
    model.config.n_positions=512
  GPT-2 large, length 1024: >-
    experiment=gpt2_pretrain model.layers=36 model.config.n_embd=1280 model.config.n_head=20 ipu.stages=16
    ipu.layers_per_ipu=[0,2,2,2,2,2,2,2,2,3,3,3,3,3,3,2] ipu.replicas=1 ipu.gradient_accumulation=8192
impossible:
  BERT-large on one IPU: >-
    experiment=bert ipu.stages=1 ipu.layers_per_ipu=auto ipu.micro_batch=1 ipu.memory_proportion=0.15
  ViT-B/16 in float32 on one IPU, with Adam on chip: >-
    model=vit_b16 data=folder optimizer=adam ipu.micro_batch=1 ipu.gradient_accumulation=8
  Seven BERT-large layers on an IPU, with Adam on chip: >-
    experiment=bert optimizer=adam ipu.optimizer_state=on_chip ipu.micro_batch=1
