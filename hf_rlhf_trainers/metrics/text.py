"""ROUGE and BLEU as `evaluate` metrics that need no network and read any script."""

from statistics import fmean

import datasets
import evaluate
import regex
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu import BLEU

__all__ = ["Bleu", "Rouge"]

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_WORD = regex.compile(rf"[{_UNSPACED}]|(?:(?![{_UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}])+")
_HAN = regex.compile(r"\p{Han}")


class _TextMetric(evaluate.Metric):
    def __init__(self, **options: object) -> None:
        # In memory, or runs that share a machine would wait for one another's cache file.
        super().__init__(**{"keep_in_memory": True, **options})

    def _info(self) -> evaluate.MetricInfo:
        columns = {"predictions": datasets.Value("string"), "references": datasets.Value("string")}
        return evaluate.MetricInfo(description=self.__doc__ or "", citation="", features=datasets.Features(columns))


class Rouge(_TextMetric):
    """`rouge-1`, `rouge-2` and `rouge-l`: the mean F1 over rows, from 0 to 100, without stemming.

    A word is a lower-cased run of letters and digits, or one character of a script that is written without spaces.
    """

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        names = {"rouge-1": "rouge1", "rouge-2": "rouge2", "rouge-l": "rougeL"}
        scorer = RougeScorer(list(names.values()), tokenizer=_Words())
        rows = [scorer.score(*pair) for pair in zip(references, predictions, strict=True)]
        return {name: 100 * fmean(row[kind].fmeasure for row in rows) for name, kind in names.items()}


class Bleu(_TextMetric):
    """`bleu-4`: sacreBLEU over the corpus, from 0 to 100, with its Chinese tokenizer if a reference needs it."""

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        tokenizer = "zh" if any(_HAN.search(reference) for reference in references) else "13a"
        bleu = BLEU(tokenize=tokenizer, force=True)
        return {"bleu-4": bleu.corpus_score(predictions, [references]).score}


class _Words:
    """`rouge_score`'s own tokenizer drops everything outside a-z and 0-9."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())
