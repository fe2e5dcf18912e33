"""A small SentencePiece-like tokenizer."""

import string


def write_piece_tokenizer(folder):
    """As SigLIP's and T5's: no start token, and a word may begin with a bare space piece."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    pieces = ['<pad>', '</s>', '<unk>', '▁', *string.ascii_letters, *string.punctuation]
    pieces += ['▁image', '▁of', '▁cat', '▁sea', '▁kind', '▁thing']
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing('$A </s>', None, [('</s>', 1)])
    special = dict(pad_token='<pad>', eos_token='</s>', unk_token='<unk>')
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
