//! Mistral's `tekken.json`. The chat formats are those that `mistral-common` 1.13 encodes.

use super::*;

const WRONG_PATTERN: &str = r" ?\p{L}+|\s+|.";

fn file(form: &str, name: &str) -> Value {
    serde_json::from_str(RECORDED["forms"][form][name].as_str().unwrap()).unwrap()
}

/// The recorded `tekken.json`, with one value changed.
fn changed(pointer: &str, value: Value) -> Value {
    let mut tekken = file("tekken ranks", "tekken.json");
    *tekken.pointer_mut(pointer).unwrap() = value;
    json!({"tekken.json": tekken})
}

pub fn of_version(version: &str) -> Tokenizer {
    load("tekken ranks", changed("/config/version", json!(version)))
}

#[test]
fn with_no_template_its_version_decides_the_chat_format() {
    let turns = [(Role::Bot, "Hi "), (Role::User, "a"), (Role::User, "b"), (Role::Bot, "c"), (Role::User, "[INST]")];
    for (version, expected) in [
        ("v3", "<s>[INST][/INST]Hi</s>[INST]a\n\nb[/INST]c</s>[INST]P\n\n[INST][/INST]"),
        ("v13", "<s>[SYSTEM_PROMPT]P[/SYSTEM_PROMPT]Hi</s>[INST]a\n\nb[/INST]c</s>[INST][INST][/INST]"),
    ] {
        let tokenizer = of_version(version);
        let input = chat(&tokenizer, "P", &turns).unwrap();
        assert_eq!((input.text.as_str(), &input.end_of_turn[..]), (expected, &["</s>".to_owned()][..]));
        // The user's `[INST]` is six bytes of text, and the input has one BOS.
        assert_eq!(input.tokens[input.tokens.len() - 7..], [103, 85, 90, 95, 96, 105, 4]);
        assert_eq!(input.tokens.iter().filter(|&&token| token == 1).count(), 1);
        assert_eq!((tokenizer.encode("a").unwrap(), tokenizer.eos_token()), (vec![1, 109], Some(2)));
        assert_eq!((tokenizer.warnings().len(), tokenizer.template_rewrites().unwrap().len()), (1, 0));
    }
    assert!(!of_version("v99").has_chat_template());
    let own = load("tekken ranks", json!({"chat_template.jinja": "{{ bos_token }}{{ messages[0].content }}"}));
    assert_eq!((chat(&own, "", &[(Role::User, "a")]).unwrap().tokens, own.warnings().len()), (vec![1, 109], 0));
}

#[test]
fn an_early_file_has_special_tokens_that_it_does_not_list() {
    let mut files = changed("/special_tokens", Value::Null);
    let config = &mut files["tekken.json"]["config"];
    (config["version"], config["default_num_special_tokens"], config["default_vocab_size"]) =
        (json!("v7"), json!(24), json!(280));
    let ids = load("tekken ranks", files).encode("[/INST]<pad>[SYSTEM_PROMPT][TOOL_CONTENT]<SPECIAL_23>a").unwrap();
    assert_eq!(ids, [1, 4, 11, 17, 19, 23, 121]);
}

#[test]
fn a_conversion_with_the_wrong_pattern_is_corrected_or_warned_of() {
    let mut converted = file("tekken", "tokenizer.json");
    converted["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = WRONG_PATTERN.into();
    let (right, ranks) = (load("tekken", json!({})).encode("oW").unwrap(), file("tekken ranks", "tekken.json"));
    for (model_type, file, content, is_corrected, warnings) in [
        ("mistral3", "tekken.json", ranks, true, 0),
        ("mistral3", "tokenizer_config.json", json!({"fix_mistral_regex": true}), true, 0),
        ("mistral3", "tokenizer_config.json", json!({"fix_mistral_regex": false}), false, 0),
        ("mistral3", "tokenizer_config.json", json!({}), false, 1),
        ("llama", "tokenizer_config.json", json!({"fix_mistral_regex": true}), false, 0),
    ] {
        let files = json!({"tokenizer.json": converted, "config.json": {"model_type": model_type}, file: content});
        let tokenizer = load("tekken", files);
        let found = (tokenizer.encode("oW").unwrap() == right, tokenizer.warnings().len());
        assert_eq!(found, (is_corrected, warnings), "{model_type} {file}");
    }
}

#[test]
fn thoughts_between_its_special_tokens_are_kept_out_of_the_answer() {
    let tokenizer = Arc::new(of_version("v13"));
    let mut stream = TextStream::new(tokenizer.clone(), &[], Arc::new([])).with_thoughts(false);
    let reply = tokenizer.encode("[THINK]Hm, 歪.[/THINK]Yes").unwrap();
    let answer = String::from_iter(reply.into_iter().map(|token| stream.push(token).unwrap())) + &stream.flush();
    assert_eq!([stream.take_thoughts(), answer], ["Hm, 歪.", "Yes"]);
    assert_eq!((tokenizer.thought_token(), tokenizer.closing_of_thought().unwrap()), (Some(8), vec![9]));
}

#[test]
fn a_damaged_file_is_refused_by_its_field() {
    for (pointer, value, named) in [
        ("/config/pattern", json!("("), "config.pattern"),
        ("/config/default_vocab_size", json!(5), "default_vocab_size"),
        ("/config/default_vocab_size", json!(u64::MAX), "default_vocab_size"),
        ("/config/default_num_special_tokens", json!(3), "default_num_special_tokens"),
        ("/config/default_num_special_tokens", json!(u64::MAX), "default_num_special_tokens"),
        ("/special_tokens", Value::Null, "special_tokens"),
        ("/special_tokens/4/rank", json!(3), "special_tokens: entry 4"),
        ("/special_tokens/4/token_str", json!("[INST]"), "[INST] twice"),
        ("/vocab/9/token_bytes", json!("YQ=="), "rank 9"),
        ("/vocab/260/token_bytes", json!("!"), "rank 260"),
        ("/vocab/260/token_bytes", json!(""), "rank 260"),
        ("/vocab/260/rank", json!(7), "vocab: entry 260"),
        ("/config", json!({}), "pattern"),
    ] {
        let error = Tokenizer::load(folder("tekken ranks", &changed(pointer, value)).path()).err().unwrap();
        assert!(matches!(&error, Error::File { file: "tekken.json", problem } if problem.contains(named)), "{error}");
    }
}
