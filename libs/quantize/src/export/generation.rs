//! A submission's settings, in the files from which `transformers` and vLLM take their defaults.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use gauntlet_checkpoint::{CHAT_TEMPLATE, GENERATION_CONFIG};
use gauntlet_proto::v1::ChatSettings;
use gauntlet_requests::{Settings, conversations};
use gauntlet_text::{Conversation, Overflow, Style, TemplateKwargs, Tokenizer};
use serde_json::json;

use crate::Error;

const SAMPLE_TOKENS: usize = 1 << 14;

/// Returns a warning for each way in which other engines would still differ.
pub fn write(folder: &Path, eos_tokens: &BTreeSet<u32>, given: &ChatSettings) -> Result<Vec<String>, Error> {
    let tokenizer = Tokenizer::load(folder)?;
    let (settings, mut warnings) = (Settings::resolve(given, tokenizer.has_chat_template())?, Vec::new());
    let mut stopping_words = settings.stopping_words.clone();
    match &settings.style {
        Style::ChatTemplate => {
            stopping_words.extend(tokenizer.end_of_turn()?);
            let rewrites = tokenizer.template_rewrites()?.into_iter();
            warnings.extend(rewrites.map(|rewrite| format!("{rewrite}, which only Gauntlet does")));
        }
        Style::Formatter(formatter) => {
            let write_and_compare = |gap| {
                fs::write(folder.join(CHAT_TEMPLATE), formatter.as_chat_template(&tokenizer, gap)?)?;
                is_like_template(&settings.style, &Tokenizer::load(folder)?)
            };
            // SentencePiece puts a space before a text, but not before one that follows a special token.
            if !write_and_compare("")? && !write_and_compare(" ")? {
                warnings.push(
                    "the chat template gives other tokens than the formatter did, so other engines' replies may differ"
                        .into(),
                );
            }
        }
    }
    let (tokens, texts): (Vec<_>, Vec<_>) =
        stopping_words.iter().partition(|word| tokenizer.special_token(word).is_some());
    let tokens = tokens.into_iter().filter_map(|word| tokenizer.special_token(word)).chain(tokenizer.eos_token());
    let mut config = json!({
        "do_sample": settings.temperature > 0.0,
        "temperature": settings.temperature,
        "top_k": settings.top_k,
        "top_p": settings.top_p,
        "min_p": settings.min_p,
        "repetition_penalty": settings.repetition_penalty,
        "max_new_tokens": settings.reserved_output_tokens(),
        "eos_token_id": BTreeSet::from_iter(tokens.chain(eos_tokens.iter().copied())),
    });
    for (field, penalty) in
        [("presence_penalty", settings.presence_penalty), ("frequency_penalty", settings.frequency_penalty)]
    {
        if penalty != 0.0 {
            config[field] = penalty.into();
            warnings.push(format!("transformers has no {field}"));
        }
    }
    if !texts.is_empty() {
        config["stop_strings"] = json!(texts);
        warnings.push(format!("vLLM takes stopping words only from a request, so send \"stop\": {}", json!(texts)));
        warnings.push("transformers needs the tokenizer for stopping words, so call generate with tokenizer=".into());
    }
    fs::write(folder.join(GENERATION_CONFIG), format!("{config:#}\n"))?;
    Ok(warnings)
}

/// A formatter's text is tokenized apart from the tokenizer's opening token, and a template's together with it.
fn is_like_template(formatter: &Style, tokenizer: &Tokenizer) -> Result<bool, Error> {
    let sample = conversations::from_request(conversations::question("Hello there".into(), 1))?;
    let sample = Conversation { memory: "Be kind.".into(), ..sample };
    let tokens = |style: &Style| {
        style
            .render_with(&TemplateKwargs::new(), tokenizer, &sample, SAMPLE_TOKENS, Overflow::Refuse)
            .map(|it| it.tokens)
    };
    Ok(tokens(formatter)? == tokens(&Style::ChatTemplate)?)
}
