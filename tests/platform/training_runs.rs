//! The folders that a trainer leaves, and the tokenizers and templates that fine-tunes come with.

use std::fs;
use std::path::Path;

use gauntlet_proto::v1::*;
use gauntlet_testkit::{TinyModel, VOCABULARY, Weights, recorded_model};
use serde_json::{Value, json};

use crate::support::*;

async fn check(args: &[&str]) -> Value {
    json_of(&succeed(gauntlet(&["check", "--json"]).args(args)).await)
}

fn copy(from: &Path, files: &[&str], to: &Path) -> String {
    fs::create_dir_all(to).unwrap();
    files.iter().for_each(|file| _ = fs::copy(from.join(file), to.join(file)).unwrap());
    to.canonicalize().unwrap().to_str().unwrap().into()
}

#[tokio::test]
async fn a_checkpoint_with_no_tokenizer_takes_its_parents_its_bases_or_the_named_one_and_says_so() {
    let (run, other, alone) = (TinyModel::llama(1), TinyModel::llama(2), tempfile::tempdir().unwrap());
    let [within, apart] = [run.path(), alone.path()]
        .map(|folder| copy(run.path(), &["config.json", "model.safetensors"], &folder.join("checkpoint-3")));
    for (args, expected, is_said) in [
        (vec![&*within], run.name(), true),
        (vec![&*apart, "--base", other.name()], other.name(), true),
        (vec![&*within, "--tokenizer", other.name()], other.name(), false),
    ] {
        let report = check(&args).await;
        assert_eq!(
            (&report["model_info"]["tokenizer"], &report["model_info"]["has_chat_template"]),
            (&json!(expected), &json!(true))
        );
        assert_eq!(report["warnings"].to_string().contains(expected), is_said, "{report}");
    }
    assert!(fail(&mut gauntlet(&["check", &apart])).await.contains("--tokenizer"));

    let artifact = alone.path().join("artifact");
    succeed(gauntlet(&["quantize", &within, "--out"]).arg(&artifact)).await;
    assert_eq!(
        fs::read(artifact.join("tokenizer.json")).unwrap(),
        fs::read(run.path().join("tokenizer.json")).unwrap()
    );
}

#[tokio::test]
async fn a_run_of_adapters_reaches_a_verdict_and_is_run_again_when_its_base_changes() {
    let (base, judge, data) =
        (TinyModel::recorded("llama-3"), TinyModel::cross_encoder(9), tempfile::tempdir().unwrap());
    let checkpoints = [("lora", "checkpoint-1"), ("patterns", "checkpoint-2")].map(|(name, folder)| {
        let files = ["adapter_config.json", "adapter_model.safetensors"];
        copy(TinyModel::adapter(name).path(), &files, &data.path().join("runs/7").join(folder))
    });
    let run = async |checkpoints: &[String]| {
        let mut command =
            gauntlet(&["run", "--json", "--battles", "2", "--baseline", base.name(), "--base", base.name()]);
        command.args(["--judge", judge.name(), "--reward-model", judge.name()]).args(QUICK).args(checkpoints);
        let verdict = json_of(&succeed(command.arg("--data").arg(data.path().join("data"))).await)["verdict"].take();
        let pairs = verdict["comparisons"].as_array().unwrap().iter();
        let mut pairs =
            Vec::from_iter(pairs.map(|it| json!([it["submission_id"], it["against"], it["conversations"]])));
        pairs.sort_by_key(Value::to_string);
        json!(pairs)
    };
    assert_eq!(
        run(&checkpoints).await,
        json!([["checkpoint-1_v1", "llama-3_v1", 2], ["checkpoint-2_v1", "llama-3_v1", 2]])
    );
    gauntlet_testkit::scale_tensor(base.path(), "model.norm.weight", 0.5);
    assert_eq!(run(&checkpoints[..1]).await, json!([["checkpoint-1_v2", "llama-3_v2", 2]]));
}

#[tokio::test]
async fn a_reply_stops_at_its_templates_end_of_turn_though_no_config_names_it() {
    // With a head of zeros, the likeliest token is the first, `<unk>`.
    let (model, mut tensors) = (TinyModel::llama(1), TinyModel::llama(1).tensors());
    tensors
        .insert("lm_head.weight".into(), Weights { shape: vec![VOCABULARY, 40], values: vec![0.0; VOCABULARY * 40] });
    model.write_tensors("model.safetensors", &tensors);
    model.write("chat_template.jinja", "{% for m in messages %}{{ m.role }}: {{ m.content }}<unk>\n{% endfor %}");
    let server = Server::serve(&[model.name()]).await;
    for (ignore_eos, expected) in [(false, json!(["stop", 1])), (true, json!(["length", 5]))] {
        let body = json!({"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 5, "ignore_eos": ignore_eos});
        let reply = server.request(reqwest::Method::POST, "/v1/chat/completions").json(&body).send().await.unwrap();
        let reply: Value = reply.json().await.unwrap();
        assert_eq!(json!([reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]]), expected);
    }
    let params = GenerationParams { temperature: Some(0.0), best_of: Some(1), ..GenerationParams::default() };
    let request = ChatRequest { generation_params: Some(params), ..chat_request("") };
    let reply = server.channel.inference().chat(request).await.unwrap().into_inner();
    assert_eq!(reply.candidates[0].finish_reason(), FinishReason::Stop);
}

#[tokio::test]
async fn a_pad_token_with_no_embedding_is_served_and_each_rewrite_of_roles_is_shown() {
    let model = TinyModel::llama(1);
    model.set("tokenizer_config.json", "pad_token", json!("[PAD]"));
    assert!(check(&[model.name()]).await["warnings"][0].as_str().unwrap().contains("[PAD]"));
    let reply = Server::serve(&[model.name()]).await.complete(json!({"prompt": "[PAD]", "max_tokens": 1})).await;
    assert_eq!(reply["usage"]["prompt_tokens"], 6);

    for (name, rewrites) in [("mistral", 6), ("qwen3", 0)] {
        let report = check(&[recorded_model(name).to_str().unwrap(), "--max-input-tokens", "900"]).await;
        assert_eq!(report["warnings"].as_array().unwrap().len(), rewrites, "{report}");
    }
}

#[tokio::test]
async fn a_report_quotes_only_the_conversations_that_its_verdict_counts() {
    let (models, judge, data) =
        ([1, 2].map(TinyModel::llama), TinyModel::cross_encoder(9), tempfile::tempdir().unwrap());
    let [prompts, report] = ["prompts.csv", "report.md"].map(|name| data.path().join(name));
    for (own, other) in [("earlier", "later"), ("later", "earlier")] {
        fs::write(&prompts, format!("prompt\n{own} one\n{own} two")).unwrap();
        let mut run = gauntlet(&["run", "--baseline", models[0].name(), models[1].name(), "--judge", judge.name()]);
        run.args(["--reward-model", judge.name()]).args(QUICK).arg("--conversations").arg(&prompts);
        succeed(run.arg("--report").arg(&report).arg("--data").arg(data.path().join("data"))).await;
        let text = fs::read_to_string(&report).unwrap();
        assert!(text.contains(&format!("{own} one")) && !text.contains(&format!("{other} one")), "{text}");
    }
}

#[tokio::test]
async fn what_a_trainers_wrappers_and_python_write_into_configs_is_read() {
    for class in ["FSDPLlamaForCausalLM", "LLaMAForCausalLM", "PeftModelForCausalLM"] {
        let model = TinyModel::recorded("llama-3");
        model.set("config.json", "architectures", json!([class]));
        let config = fs::read_to_string(model.path().join("tokenizer_config.json")).unwrap();
        model.write("tokenizer_config.json", config.replacen('{', r#"{"model_max_length": Infinity, "#, 1));
        assert_eq!(check(&[model.name()]).await["model_info"]["architecture"], "LlamaForCausalLM");
    }
    let output = tempfile::tempdir().unwrap();
    let within = copy(&recorded_model("llama-3"), &["config.json"], &output.path().join("checkpoint-3"));
    assert!(fail(gauntlet(&["check"]).arg(output.path())).await.contains(&within));
}

#[tokio::test]
async fn an_empty_system_message_turns_a_templates_default_persona_off() {
    let model = TinyModel::llama(1);
    let template =
        "{% if messages[0].role != 'system' %}Be kind.{% endif %}{% for m in messages %}{{ m.content }}{% endfor %}";
    model.write("chat_template.jinja", template);
    let (server, mut tokens) = (Server::serve(&[model.name()]).await, Vec::new());
    let messages = [json!({"role": "system", "content": ""}), json!({"role": "user", "content": "Hi"})];
    for messages in [&messages[..], &messages[1..]] {
        let request = server.request(reqwest::Method::POST, "/v1/chat/completions");
        let reply = request.json(&json!({"messages": messages, "max_tokens": 1})).send().await.unwrap();
        tokens.push(reply.json::<Value>().await.unwrap()["usage"]["prompt_tokens"].clone());
    }
    assert_eq!(tokens, ["Hi".len(), "Be kind.Hi".len()]);
}
