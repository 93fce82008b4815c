"""What is measured: ranking accuracy, ROUGE, BLEU and perplexity; and the predictions file.

`Rouge` and `Bleu`, in `hf_rlhf_trainers.metrics.text`, are public.
"""
