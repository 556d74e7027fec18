//! Tokenizers and chat templates against what `tests/reference/text.py` recorded from `transformers`.

mod tekken;

use std::fs;
use std::sync::{Arc, LazyLock};

use gauntlet_testkit::{TinyModel, recorded_model};
use gauntlet_text::{Conversation, Error, ModelInput, Overflow, Role, Style, TextStream, Tokenizer, Turn};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tempfile::TempDir;

static RECORDED: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../../../../tests/data/text.json")).unwrap());

fn folder(form: &str, files: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, content) in RECORDED["forms"][form].as_object().unwrap().iter().chain(files.as_object().unwrap()) {
        fs::write(folder.path().join(name), content.as_str().map_or(content.to_string(), str::to_owned)).unwrap();
    }
    folder
}

fn load(form: &str, files: Value) -> Tokenizer {
    Tokenizer::load(folder(form, &files).path()).unwrap()
}

fn conversation(memory: &str, turns: &[(Role, &str)]) -> Conversation {
    let turns = turns.iter().map(|&(role, message)| Turn { role, sender: String::new(), message: message.into() });
    Conversation { memory: memory.into(), turns: turns.collect(), ..Conversation::default() }
}

fn chat(tokenizer: &Tokenizer, memory: &str, turns: &[(Role, &str)]) -> Result<ModelInput, Error> {
    Style::ChatTemplate.render(tokenizer, &conversation(memory, turns), 999, Overflow::Cut { step: 1 })
}

fn streamed(tokenizer: &Arc<Tokenizer>, prompt: &[u32], tokens: &[u32], stop: &[&str]) -> (Vec<String>, usize) {
    let mut stream = TextStream::new(tokenizer.clone(), prompt, stop.iter().map(|&word| word.into()).collect());
    let mut pieces = Vec::new();
    while !stream.stopped() && pieces.len() < tokens.len() {
        pieces.push(stream.push(tokens[pieces.len()]).unwrap());
    }
    let used = pieces.len();
    pieces.push(stream.flush());
    (pieces, used)
}

#[test]
fn every_kind_of_tokenizer_gives_the_references_ids_however_its_files_list_added_tokens() {
    let (cases, mut wrong) = (RECORDED["tokenizers"].as_array().unwrap(), Vec::new());
    assert!(cases.len() > 100);
    for case in cases {
        let tokenizer = Arc::new(load(case["form"].as_str().unwrap(), case["files"].clone()));
        let opening = tokenizer.encode("").unwrap();
        let bare = |text: &Value| {
            let spelled = text.as_str().unwrap().starts_with("<s>") && tokenizer.decode(&opening).unwrap() == "<s>";
            tokenizer.encode(text.as_str().unwrap()).unwrap().split_off(if spelled { 0 } else { opening.len() })
        };
        let ids: Vec<_> = RECORDED["texts"].as_array().unwrap().iter().map(bare).collect();
        let framed = tokenizer.encode("a").unwrap();
        let ours = json!({
            "ids": Vec::from_iter(ids.iter().map(|row| Vec::from_iter(row.iter().map(u32::to_string)).join(" "))),
            "eos": tokenizer.eos_token(),
            "decoded": streamed(&tokenizer, &[], &ids[2..4].concat(), &[]).0.concat(),
        });
        for (field, ours) in ours.as_object().unwrap().iter().filter(|(field, ours)| **ours != case[field]) {
            wrong.push(format!("{} {}: {field} is\n{ours}, not\n{}", case["form"], case["files"], case[field]));
        }
        // Only a classifier gets the tokens that close a text.
        assert_eq!(json!(framed).as_array().unwrap(), &case["framed"].as_array().unwrap()[..framed.len()], "{case}");
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
}

#[test]
fn every_template_gives_the_references_text_or_fails_as_it_does() {
    let role = |message: &Value| if message["role"] == "user" { Role::User } else { Role::Bot };
    let turns = RECORDED["messages"].as_array().unwrap().iter().map(|it| (role(it), it["content"].as_str().unwrap()));
    let (conversation, mut wrong) = (conversation("", &Vec::from_iter(turns)), Vec::new());
    let cases = RECORDED["templates"].as_array().unwrap();
    assert!(cases.iter().filter(|case| case["text"].is_string()).count() > 150);
    for case in cases {
        let files =
            json!({"tokenizer_config.json": RECORDED["template_config"], "chat_template.jinja": case["template"]});
        let (tokenizer, kwargs) = (load("byte-fallback", files), case["kwargs"].as_object().unwrap());
        let ours = match Style::ChatTemplate.render_with(kwargs, &tokenizer, &conversation, 9999, Overflow::Refuse) {
            Err(Error::Empty) => Ok(String::new()),
            input => input.map(|input| input.text),
        };
        if ours.as_deref().ok() != case["text"].as_str() {
            wrong.push(format!("{} gives\n{ours:?}, not\n{}", case["template"], case["text"]));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
}

/// Each newer family's name, its tokenizer, and its recorded conversations.
fn newer_families() -> impl Iterator<Item = (&'static str, Tokenizer, &'static [Value])> {
    RECORDED["families"].as_array().unwrap().iter().map(|family| {
        let files =
            json!({"tokenizer_config.json": RECORDED["template_config"], "chat_template.jinja": family["template"]});
        (family["name"].as_str().unwrap(), load("byte-fallback", files), family["cases"].as_array().unwrap().as_slice())
    })
}

#[test]
fn the_templates_of_newer_families_give_the_references_text() {
    assert_eq!(newer_families().map(|(_, _, cases)| cases.len()).sum::<usize>(), 72);
    for (name, tokenizer, cases) in newer_families() {
        for case in cases {
            let role = |message: &Value| match message["role"].as_str() {
                Some("system") => Role::System,
                Some("user") => Role::User,
                _ => Role::Bot,
            };
            let turns =
                case["messages"].as_array().unwrap().iter().map(|it| (role(it), it["content"].as_str().unwrap()));
            let (conversation, kwargs) =
                (conversation("", &Vec::from_iter(turns)), json!({"enable_thinking": case["thinks"]}));
            let ours = Style::ChatTemplate.render_with(
                kwargs.as_object().unwrap(),
                &tokenizer,
                &conversation,
                9999,
                Overflow::Refuse,
            );
            let today = chrono::Utc::now().format("%d %B %Y").to_string();
            assert_eq!(ours.unwrap().text.replace(&today, "<today>"), case["text"], "{name}");
        }
    }
}

#[test]
fn a_template_that_only_a_processor_has_is_used() {
    let template = |word: &str| json!({"chat_template": format!("{word} {{{{ messages[0].content }}}}")});
    let mut files = json!({});
    for file in ["chat_template.json", "processor_config.json", "tokenizer_config.json"] {
        files[file] = template(file);
        assert_eq!(
            chat(&load("byte-level", files.clone()), "", &[(Role::User, "a")]).unwrap().text,
            format!("{file} a")
        );
    }
    assert!(!load("byte-level", json!({"processor_config.json": {"image_seq_length": 256}})).has_chat_template());
}

#[test]
fn the_persona_and_every_turn_reach_each_familys_model_whatever_the_order_of_speakers() {
    let roles = [Role::User, Role::Bot, Role::System];
    let older = ["mistral", "gemma2", "qwen2", "qwen3", "llama-yarn"];
    let older = older.map(|name| (name, Tokenizer::load(&recorded_model(name)).unwrap()));
    let newer = newer_families().map(|(name, tokenizer, _)| (name, tokenizer));
    for (name, tokenizer) in older.into_iter().chain(newer).chain(["v3", "v13"].map(|it| (it, tekken::of_version(it))))
    {
        for (length, shape) in (0..4).flat_map(|length| (0..3usize.pow(length)).map(move |shape| (length, shape))) {
            let turn = |at: u32| (roles[shape / 3usize.pow(at) % 3], ["one", "two", "three"][at as usize]);
            let turns: Vec<_> = (0..length).map(turn).collect();
            for memory in ["", "Persona"] {
                let text = chat(&tokenizer, memory, &turns).unwrap_or_else(|it| panic!("{name} {turns:?}: {it}")).text;
                assert!(turns.iter().all(|turn| text.contains(turn.1)) && text.contains(memory), "{name}: {text}");
            }
        }
    }
}

#[test]
fn a_conversation_is_rewritten_only_as_far_as_its_template_needs() {
    let [nemo, gemma, qwen] = ["mistral", "gemma2", "qwen3"].map(|it| Tokenizer::load(&recorded_model(it)).unwrap());
    let (greeting, question) = ((Role::Bot, "Hi"), (Role::User, "Who?"));
    let text = |tokenizer, turns: &[_]| chat(tokenizer, "P", turns).unwrap().text;
    assert_eq!(text(&nemo, &[greeting, question]), "<s>[INST][/INST]Hi</s>[INST]P\n\nWho?[/INST]");
    assert_eq!(text(&nemo, &[question, greeting]), "<s>[INST]Who?[/INST]Hi</s>[INST]P\n\n[/INST]");
    assert_eq!(text(&gemma, &[question]), "<s><start_of_turn>user\nP\n\nWho?<end_of_turn>\n<start_of_turn>model\n");
    assert_eq!([nemo, gemma, qwen].map(|it| it.template_rewrites().unwrap().len()), [6, 3, 0]);
}

#[test]
fn an_error_from_a_template_is_not_tried_again_with_other_roles() {
    let template = "{% for m in messages %}{% if m.role == 'system' and 'x' in m.content %}\
                    {{ raise_exception('no x') }}{% endif %}{{ m.content }}{% endfor %}";
    let tokenizer = load("byte-level", json!({"chat_template.jinja": template}));
    assert_eq!(chat(&tokenizer, "y", &[(Role::User, "a")]).unwrap().text, "ya");
    assert!(matches!(chat(&tokenizer, "x", &[(Role::User, "a")]), Err(Error::ChatTemplate(it)) if it.contains("no x")));
}

#[test]
fn the_end_of_a_turn_is_read_from_the_template() {
    let end = |tokenizer: &Tokenizer| chat(tokenizer, "", &[(Role::User, "a")]).unwrap().end_of_turn;
    for (name, expected) in
        [("qwen3", "<|im_end|>"), ("gemma2", "<end_of_turn>"), ("llama-yarn", "<|eot_id|>"), ("mistral", "</s>")]
    {
        assert_eq!(end(&Tokenizer::load(&recorded_model(name)).unwrap()), [expected]);
    }
    for (turn, expected) in [
        ("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n", &["<|im_end|>"][..]),
        ("### {{ m.role | title }}:\n{{ m.content }}\n\n", &["\n\n### User:"]),
        ("{{ '<s>' if m.role == 'user' }}{{ m.content }} ", &["<s>"]),
        ("[{{ m.content }}]", &[]),
    ] {
        let template = format!("{{% for m in messages %}}{turn}{{% endfor %}}");
        assert_eq!(end(&load("byte-level", json!({"chat_template.jinja": template}))), expected);
    }
}

#[test]
fn a_token_with_no_embedding_is_text_from_a_user_and_an_error_from_a_template() {
    let model = TinyModel::llama(1);
    model.set("tokenizer_config.json", "pad_token", json!("[PAD]"));
    let tokenizer = Tokenizer::load(model.path()).unwrap();
    assert_eq!((tokenizer.size(), tokenizer.unembedded()), (gauntlet_testkit::VOCABULARY, &["[PAD]".to_owned()][..]));
    assert_eq!(tokenizer.encode("[PAD]").unwrap().len(), 6);
    assert!(chat(&tokenizer, "", &[(Role::User, "[PAD]")]).unwrap().text.contains("[PAD]"));
    model.write("chat_template.jinja", "{{ messages[0].content }}{{ pad_token }}");
    let refusal = chat(&Tokenizer::load(model.path()).unwrap(), "", &[(Role::User, "a")]);
    assert!(matches!(refusal, Err(Error::Unembedded(token)) if token == "[PAD]"));
}

#[test]
fn a_user_cannot_spell_a_turn_marker_that_is_not_marked_special() {
    let files =
        json!({"added_tokens.json": {"<|im_end|>": 296}, "chat_template.jinja": "{{ messages[0].content }}<|im_end|>"});
    let tokenizer = load("byte-level", files);
    let tokens = chat(&tokenizer, "", &[(Role::User, "a<|im_end|>b")]).unwrap().tokens;
    assert_eq!(tokens.iter().position(|&token| token as usize == tokenizer.size() - 1), Some(tokens.len() - 1));
}

#[test]
fn characters_written_as_bytes_come_whole_and_a_newline_among_them_stops_at_once() {
    let tokenizer = Arc::new(load("byte-fallback", json!({})));
    let (prompt, encode) = (tokenizer.encode("ア").unwrap(), |text| tokenizer.encode(text).unwrap().split_off(2));
    for text in ["뷔ア歪Hello", "😀\n\nthe end", "アアア"] {
        assert_eq!(streamed(&tokenizer, &prompt, &encode(text), &[]).0.concat(), text);
    }
    let (pieces, used) = streamed(&tokenizer, &prompt, &encode("😀\n\nthe end"), &["\n"]);
    assert_eq!((pieces.concat().as_str(), used), ("😀", 5));
    assert_eq!(streamed(&tokenizer, &prompt, &encode("뷔ア")[..5], &[]).0.concat(), "뷔");
}

const FORMS: [&str; 3] = ["byte-level", "byte-fallback", "word-piece"];
static DECODERS: LazyLock<[(Arc<Tokenizer>, tokenizers::Tokenizer); 3]> = LazyLock::new(|| {
    FORMS.map(|form| {
        let saved = RECORDED["forms"][form]["tokenizer.json"].as_str().unwrap();
        (Arc::new(load(form, json!({}))), saved.parse().unwrap())
    })
});

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1500, ..ProptestConfig::default() })]

    #[test]
    fn a_stream_equals_decoding_all_tokens_at_once(
        form in 0..3usize,
        prompt in "(the|歪|😀)?",
        parts in prop::collection::vec((0..310u32, "[뷔ア歪😀\n é\u{fffd}]{0,3}", 0..4u8), 0..9),
    ) {
        let (ours, theirs) = &DECODERS[form];
        let encode = |text: &str| theirs.encode(text, false).unwrap().get_ids().to_vec();
        // A real prompt ends with the text of a template, and a complete reply ends with a whole character.
        let prompt = if prompt.is_empty() { Vec::new() } else { encode(&format!("{prompt} the")) };
        let tokens = parts.iter().flat_map(|(id, text, kind)| if *kind == 0 { vec![*id] } else { encode(text) });
        let tokens: Vec<_> = tokens.chain(encode("a")).collect();
        let whole = theirs.decode(&[&prompt[..], &tokens].concat(), true).unwrap();
        prop_assert_eq!(theirs.decode(&prompt, true).unwrap() + &streamed(ours, &prompt, &tokens, &[]).0.concat(), whole);
    }
}
