//! The tokenizer classes of `transformers`. Each takes only the vocabulary from `tokenizer.json`, and supplies its own
//! normalizer, pre-tokenizer and decoder (its "steps").

use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::strip::Strip;
use tokenizers::decoders::{self, DecoderWrapper};
use tokenizers::models::bpe::BPE;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::{BertNormalizer, NFC, NormalizerWrapper, Replace};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::pre_tokenizers::{self, PreTokenizerWrapper};
use tokenizers::processors::bert::BertProcessing;
use tokenizers::processors::roberta::RobertaProcessing;
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{ModelWrapper, PostProcessorWrapper, Result, SplitDelimiterBehavior, Tokenizer};

use super::tekken::{self, Tekken};
use super::{Files, WHOLE, read_optional};

const QWEN_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Unlike the earlier pattern, this keeps a combining mark with its letter.
const QWEN3_5_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|",
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
);
/// The model types whose byte-level tokenizers are Tekken.
pub const MISTRAL_TYPES: [&str; 5] = ["mistral", "mistral3", "ministral", "ministral3", "mixtral"];
const END_OF_TEXT: &str = "<|endoftext|>";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Uses `tokenizer.json` exactly as it was saved.
    AsSaved,
    Llama,
    Gemma,
    Gpt2,
    Qwen2,
    Qwen3_5,
    Roberta,
    Bert,
    /// Stands for a `tekken.json` with no `tokenizer.json` beside it.
    Tekken,
}

impl Class {
    /// `AutoTokenizer` overrules the declared class for the model types whose repos often declare a wrong one.
    pub fn of(model_type: Option<&str>, declared: Option<&str>) -> Self {
        match (model_type, declared.map(|name| name.trim_end_matches("Fast"))) {
            (Some(kind), _) if MISTRAL_TYPES.contains(&kind) => Self::AsSaved,
            (Some("granite" | "granitemoe" | "granitemoeshared" | "modernbert"), _) => Self::AsSaved,
            (Some("qwen2"), _) => Self::Qwen2,
            (Some("qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text"), _)
            | (Some("qwen3_5_text"), None)
            | (_, Some("Qwen3_5Tokenizer")) => Self::Qwen3_5,
            (Some("qwen3" | "qwen3_moe"), None) | (_, Some("Qwen2Tokenizer")) => Self::Qwen2,
            (_, Some("LlamaTokenizer")) => Self::Llama,
            (Some("gemma2" | "gemma3" | "gemma3_text"), None) | (_, Some("GemmaTokenizer")) => Self::Gemma,
            (Some("gpt2"), None) | (_, Some("GPT2Tokenizer")) => Self::Gpt2,
            (Some("roberta"), None) | (_, Some("RobertaTokenizer")) => Self::Roberta,
            (Some("bert" | "distilbert"), None) | (_, Some("BertTokenizer" | "DistilBertTokenizer")) => Self::Bert,
            _ => Self::AsSaved,
        }
    }

    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::AsSaved => &[],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Gpt2 => &[("bos_token", END_OF_TEXT), ("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT)],
            Self::Qwen2 | Self::Qwen3_5 => {
                &[("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT), ("pad_token", END_OF_TEXT)]
            }
            Self::Tekken => {
                &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>"), ("pad_token", "<pad>")]
            }
            Self::Roberta => &[
                ("bos_token", "<s>"),
                ("eos_token", "</s>"),
                ("unk_token", "<unk>"),
                ("sep_token", "</s>"),
                ("pad_token", "<pad>"),
                ("cls_token", "<s>"),
                ("mask_token", "<mask>"),
            ],
            Self::Bert => &[
                ("unk_token", "[UNK]"),
                ("sep_token", "[SEP]"),
                ("pad_token", "[PAD]"),
                ("cls_token", "[CLS]"),
                ("mask_token", "[MASK]"),
            ],
        }
    }

    /// What older checkpoints have in place of a `tokenizer.json`.
    pub fn vocabulary_files(self) -> &'static str {
        match self {
            Self::Gpt2 | Self::Qwen2 | Self::Qwen3_5 | Self::Roberta => "vocab.json, merges.txt",
            Self::Tekken => tekken::FILE,
            Self::Bert => "vocab.txt",
            Self::AsSaved | Self::Llama | Self::Gemma => WHOLE,
        }
    }

    pub fn read_vocabulary(self, files: &Files<'_>) -> Result<Tokenizer> {
        match self {
            Self::Tekken => Tekken::read(files.folder)?.tokenizer(),
            Self::Gpt2 | Self::Qwen2 | Self::Qwen3_5 | Self::Roberta => {
                let [vocabulary, merges] = ["vocab.json", "merges.txt"].map(|file| files.folder.join(file));
                Ok(Tokenizer::new(BPE::from_file(&vocabulary.to_string_lossy(), &merges.to_string_lossy()).build()?))
            }
            Self::Bert => {
                let text = read_optional(files.folder, "vocab.txt")?.ok_or("it is missing")?;
                let (words, unknown) = (WordPiece::read_bytes(text.as_bytes())?, files.special_token("unk_token"));
                let unknown = unknown.filter(|token| words.contains_key(*token)).ok_or("it has no unknown token")?;
                Ok(Tokenizer::new(WordPiece::builder().vocab(words).unk_token(unknown.into()).build()?))
            }
            Self::AsSaved | Self::Llama | Self::Gemma => {
                Err("it is missing: save the tokenizer with transformers".into())
            }
        }
    }

    /// Installs the class's normalizer, pre-tokenizer and decoder. Returns false if it kept the saved ones.
    pub fn set_steps(self, tokenizer: &mut Tokenizer, files: &Files<'_>) -> Result<bool> {
        let flag = |name: &str| files.config[name].as_bool();
        let bytes = ByteLevel::default().add_prefix_space(flag("add_prefix_space").unwrap_or(false));
        let (normalizer, pre_tokenizer, decoder): (Option<NormalizerWrapper>, PreTokenizerWrapper, DecoderWrapper) =
            match (self, tokenizer.get_model()) {
                (Self::Bert, ModelWrapper::WordPiece(_)) => {
                    let [chinese, lower] =
                        ["tokenize_chinese_chars", "do_lower_case"].map(|it| flag(it).unwrap_or(true));
                    let normalizer = BertNormalizer::new(true, chinese, flag("strip_accents"), lower);
                    (Some(normalizer.into()), BertPreTokenizer.into(), decoders::wordpiece::WordPiece::default().into())
                }
                (Self::Gpt2 | Self::Roberta, ModelWrapper::BPE(_)) => (None, bytes.into(), bytes.into()),
                (Self::Qwen2 | Self::Qwen3_5, ModelWrapper::BPE(_)) => {
                    let pattern = if self == Self::Qwen2 { QWEN_WORDS } else { QWEN3_5_WORDS };
                    let words =
                        Split::new(SplitPattern::Regex(pattern.into()), SplitDelimiterBehavior::Isolated, false)?;
                    let steps =
                        pre_tokenizers::sequence::Sequence::new(vec![words.into(), bytes.use_regex(false).into()]);
                    (Some(NFC.into()), steps.into(), bytes.into())
                }
                (Self::Gemma, ModelWrapper::BPE(_)) => {
                    let words = Split::new(" ", SplitDelimiterBehavior::MergedWithPrevious, false)?;
                    (Some(Replace::new(" ", "▁")?.into()), words.into(), sentence_piece_decoder(false)?)
                }
                (Self::Llama, ModelWrapper::BPE(_)) => {
                    let adds_space = flag("add_prefix_space").unwrap_or(true);
                    let scheme = match (adds_space, flag("legacy")) {
                        (false, _) => PrependScheme::Never,
                        (true, Some(true)) => PrependScheme::Always,
                        (true, _) => PrependScheme::First,
                    };
                    (None, Metaspace::new('▁', scheme, false).into(), sentence_piece_decoder(adds_space)?)
                }
                _ => return Ok(false),
            };
        tokenizer.with_normalizer(normalizer)?.with_pre_tokenizer(Some(pre_tokenizer)).with_decoder(Some(decoder));

        let byte_fallback = matches!(self, Self::Llama | Self::Gemma);
        if let ModelWrapper::BPE(saved) = tokenizer.get_model()
            && (saved.byte_fallback != byte_fallback || saved.ignore_merges || saved.dropout.is_some())
        {
            let mut model = saved.clone();
            (model.byte_fallback, model.ignore_merges, model.dropout) = (byte_fallback, false, None);
            tokenizer.with_model(model);
        }
        Ok(true)
    }

    /// Sets the post-processor, which adds tokens such as BOS around a text. One in `tokenizer.json` is kept, whatever
    /// `add_bos_token` says.
    pub fn set_framing(self, tokenizer: &mut Tokenizer, files: &Files<'_>, is_whole: bool) -> Result<()> {
        let token = |role: &str| -> Result<(String, u32)> {
            let spelling = files.special_token(role).ok_or_else(|| format!("it has no {role}"))?;
            Ok((spelling.into(), tokenizer.token_to_id(spelling).ok_or_else(|| format!("it has no {spelling}"))?))
        };
        let framing: PostProcessorWrapper = match self {
            _ if is_whole && tokenizer.get_post_processor().is_some() => return Ok(()),
            Self::Bert => BertProcessing::new(token("sep_token")?, token("cls_token")?).into(),
            Self::Roberta => RobertaProcessing::new(token("sep_token")?, token("cls_token")?).into(),
            _ if !is_whole && files.config["add_bos_token"].as_bool().unwrap_or(self == Self::Tekken) => {
                let (spelling, id) = token("bos_token")?;
                let mut opening = TemplateProcessing::builder();
                opening.try_single(vec![spelling.as_str(), "$A"])?.special_tokens(vec![(spelling.as_str(), id)]);
                opening.build()?.into()
            }
            _ => return Ok(()),
        };
        tokenizer.with_post_processor(Some(framing));
        Ok(())
    }
}

fn sentence_piece_decoder(drops_first_space: bool) -> Result<DecoderWrapper> {
    let mut steps = vec![Replace::new("▁", " ")?.into(), ByteFallback::new().into(), Fuse::new().into()];
    steps.extend(drops_first_space.then(|| Strip::new(' ', 1, 0).into()));
    Ok(decoders::sequence::Sequence::new(steps).into())
}
