"""Which model class a config stands for, and which Auto class loads it."""

from collections.abc import Iterator, Mapping
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

from ..core.errors import Refused, one_line

# For a config that names no class, the first of these that knows its type wins.
AUTO_CLASSES: Mapping[str, Mapping[str, Any]] = {
    "AutoModelForCausalLM": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForMultimodalLM": auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModel": auto.MODEL_MAPPING_NAMES,
    "AutoModelForSequenceClassification": auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForTokenClassification": auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForQuestionAnswering": auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    "AutoModelForImageClassification": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForSpeechSeq2Seq": auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "AutoModelForPreTraining": auto.MODEL_FOR_PRETRAINING_MAPPING_NAMES,
    "AutoModelForCTC": auto.MODEL_FOR_CTC_MAPPING_NAMES,
    "AutoModelForRNNT": auto.MODEL_FOR_RNNT_MAPPING_NAMES,
    "AutoModelForTDT": auto.MODEL_FOR_TDT_MAPPING_NAMES,
    "AutoModelForAudioClassification": auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForAudioFrameClassification": auto.MODEL_FOR_AUDIO_FRAME_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForAudioXVector": auto.MODEL_FOR_AUDIO_XVECTOR_MAPPING_NAMES,
    "AutoModelForAudioTokenization": auto.MODEL_FOR_AUDIO_TOKENIZATION_NAMES,
    "AutoModelForVideoClassification": auto.MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForObjectDetection": auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
    "AutoModelForSemanticSegmentation": auto.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES,
    "AutoModelForDepthEstimation": auto.MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES,
    "AutoModelForTimeSeriesPrediction": auto.MODEL_FOR_TIME_SERIES_PREDICTION_MAPPING_NAMES,
}
# The causal class of an encoder-decoder is its decoder alone.
_WHOLE = ("AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq")


def stock_class(config: PreTrainedConfig) -> tuple[type[PreTrainedModel], str]:
    """The class in Transformers for `config`, and the name of its Auto class."""
    named = config.architectures or ()
    parts = {type(getattr(config, key, None)) for key in config.sub_configs}

    def rank(known: tuple[str, str]) -> tuple[bool, bool]:
        return known[0] not in named, config.is_encoder_decoder and known[1] not in _WHOLE

    for name, auto_class in sorted(_known(config.model_type), key=rank):
        try:
            model_class = getattr(transformers, name)
            config_class = model_class.config_class
        except (ImportError, AttributeError) as error:
            raise Refused(
                f"Transformers can't import {name} here ({one_line(error)}).",
                "Install what it needs.",
            ) from error
        # Some causal classes are only the text half, and would leave the towers' weights out.
        if config_class not in parts:
            return model_class, auto_class
    raise Refused(
        f"No Auto class of Transformers loads a model of type {config.model_type}.",
        "If it is a part of a larger model, name that model.",
    )


def custom_class(auto_map: Mapping[str, str], architectures: list[str]) -> str | None:
    """The Auto class to use among those that a model's own code provides."""
    provided = [name for name in AUTO_CLASSES if name in auto_map]
    named = [name for name in provided if auto_map[name].rpartition(".")[2] in architectures]
    return next(iter(named or provided), None)


def types_by_class() -> dict[str, str]:
    """The model type of each class that an Auto class loads. Of several, the shortest name."""
    types = {kind for names in AUTO_CLASSES.values() for kind in names}
    longest_first = sorted(types, key=lambda kind: (len(kind), kind), reverse=True)
    return {name: kind for kind in longest_first for name, _ in _known(kind)}


def _known(model_type: str) -> Iterator[tuple[str, str]]:
    for auto_class, names in AUTO_CLASSES.items():
        found = names.get(model_type, ())
        for name in [found] if isinstance(found, str) else found:
            yield name, auto_class
