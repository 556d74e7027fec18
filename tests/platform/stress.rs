//! `gauntlet stress` and RunStress, against a mock and against real replicas.

use std::process::Stdio;

use gauntlet_proto::v1::run_stress_response::Event;
use gauntlet_proto::v1::*;
use gauntlet_testkit::TinyModel;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use crate::support::*;

fn mock() -> String {
    format!("http://{}", gauntlet_mock::start().unwrap())
}

pub fn stress(url: &str, flags: &str) -> Command {
    let mut command = gauntlet(&["stress", url, "--json"]);
    command.args(flags.split_whitespace());
    command
}

pub async fn report(command: &mut Command) -> Value {
    json_of(&succeed(command).await)
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

fn free_address() -> String {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

#[tokio::test]
async fn the_first_token_is_not_the_role_and_the_route_is_found() {
    let report =
        report(&mut stress(&mock(), "--model ttft=200,only=chat --concurrency 8 --requests 16 --rechecks 0")).await;
    let level = &report["levels"][0];
    assert_eq!([&level["concurrency"], &level["requests"], &level["failed"]], [8, 16, 0]);
    assert!(number(&level["ttft_ms"]["min"]) >= 200.0, "{level}");
    assert_eq!(level["token_gap_ms"]["samples"], 16 * 63);
    assert_eq!(level["input_tokens"]["mean"], 128.0);
    assert_eq!(report["setup"]["transport"], "HTTP/1.1, streamed /v1/chat/completions");
}

#[tokio::test]
async fn each_way_of_breaking_is_a_failure_of_its_kind_outside_the_percentiles() {
    let broken = async |(fault, kind)| {
        let flags = format!("--model fault={fault},every=4,gap=1 --api chat --output-tokens 4 --kind rate --rate 100");
        let report =
            report(stress(&mock(), &flags).args(["--requests", "12", "--timeout", "3", "--rechecks", "0"])).await;
        let level = &report["levels"][0];
        assert_eq!((&level["failures"][0]["kind"], &level["failed"]), (&json!(kind), &json!(3)), "{level}");
        assert_eq!([&level["latency_ms"]["samples"], &level["ttft_ms"]["samples"]], [9, 9]);
    };
    let faults = ["hang", "drop", "garbage", "error", "busy", "oom"];
    let kinds = ["timeout", "dropped", "malformed", "server_error", "overloaded", "out_of_memory"];
    futures::future::join_all(faults.into_iter().zip(kinds).map(broken)).await;
}

#[tokio::test]
async fn a_server_that_closes_each_connection_unannounced_fails_no_request() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut request = Vec::new();
                while !request.ends_with(b"}") && socket.read_buf(&mut request).await? > 0 {}
                let body = "data: {\"choices\": [{\"text\": \"a\"}]}\n\ndata: [DONE]\n\n";
                let response = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
                socket.write_all(response.as_bytes()).await?;
                // Close the connection just as the next request arrives.
                socket.read_u8().await
            });
        }
    });
    let report = report(&mut stress(&url, "--model any --concurrency 2 --requests 20")).await;
    assert_eq!([&report["levels"][0]["failed"], &report["levels"][0]["uncounted_replies"]], [0, 20]);
}

#[tokio::test]
async fn replies_that_end_early_are_flagged() {
    let report = report(&mut stress(&mock(), "--model eos=3 --kind check")).await;
    assert_eq!(report["levels"][0]["wrong_lengths"], 5);
    assert!(report["warnings"].to_string().contains("may not honour ignore_eos"), "{report}");
}

#[tokio::test]
async fn empty_replies_are_not_good_and_are_a_regression() {
    let (folder, url) = (TempDir::new().unwrap(), mock());
    let run = async |flags| report(stress(&url, flags).args(["--concurrency", "1"]).current_dir(&folder)).await;
    run("--out a.json").await;
    assert_eq!(run("--model eos=0 --out b.json").await["levels"][0]["goodput"], 0.0);
    let said = gauntlet(&["stress", "compare", "a.json", "b.json"]).current_dir(&folder).output().await.unwrap();
    assert!(stderr(&said).contains("a regression") && stderr(&said).contains("differ in length"), "{}", stderr(&said));
    let said = fail(stress(&url, "--workload a.json --out ./a.json").current_dir(&folder)).await;
    assert!(said.contains("would overwrite the workload"), "{said}");
}

#[tokio::test]
async fn a_probe_that_may_not_have_reached_its_model_is_inconclusive() {
    for (path, model, outcome) in
        [("", "mock", "supported"), ("", "other", "inconclusive"), ("/wrong", "mock", "inconclusive")]
    {
        let report = report(&mut stress(&(mock() + path), &format!("--kind probe --model {model}"))).await;
        assert_eq!(report["probe"]["outcome"], outcome, "{report}");
    }
}

#[tokio::test]
async fn a_generator_that_cannot_keep_up_says_so() {
    let report = report(&mut stress(&mock(), "--rate 100000 --requests 300 --input-tokens 50000 --rechecks 0")).await;
    assert!(report["warnings"].to_string().contains("load generator"), "{report}");
}

#[tokio::test]
async fn files_hold_the_report_and_a_servers_text_stays_text() {
    let (folder, url) = (TempDir::new().unwrap(), mock());
    let run = async |flags| {
        succeed(stress(&url, flags).current_dir(&folder).args(["--concurrency", "1,4", "--output-tokens", "2"])).await
    };
    let printed = run("--model fault=busy,every=9 --out a.json --out a.csv --out a.html --label gpu=<b>").await;
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    assert_eq!(serde_json::from_str::<Value>(&read("a.json")).unwrap(), json_of(&printed));

    let (page, sheet) = (read("a.html"), read("a.csv"));
    assert!(page.contains("&lt;script&gt;busy") && !page.contains("<script") && !page.contains("<b>"), "{page}");
    assert_eq!(page.matches("<svg").count(), 3);
    let rows: Vec<Vec<_>> = sheet.lines().map(|line| line.split(',').collect()).collect();
    let cell = |name| rows[2][rows[0].iter().position(|title| *title == name).unwrap()];
    let level = &json_of(&printed)["levels"][1];
    assert_eq!([cell("concurrency"), cell("failed_overloaded")], ["4", &level["failed"].to_string()]);
    assert!((cell("latency_ms_p99").parse::<f64>().unwrap() - number(&level["latency_ms"]["p99"])).abs() < 1e-6);
    assert!(!sheet.contains('='));

    run("--model fault=busy,every=2 --out b.json").await;
    let compare = async |args: [&str; 2]| {
        gauntlet(&["stress", "compare"]).args(args).current_dir(&folder).output().await.unwrap()
    };
    assert!(compare(["a.json", "a.json"]).await.status.success());
    assert!(stderr(&compare(["a.json", "b.json"]).await).contains("a regression beyond noise"));
    assert!(stderr(&compare(["a.json", "a.csv"]).await).contains("a.csv: "));
}

#[tokio::test]
async fn a_report_of_the_first_format_opens() {
    let saved = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/stress-report-1.json");
    let compared = report(&mut gauntlet(&["stress", "compare", saved, saved, "--json"])).await;
    assert_eq!(
        (&compared["regression"], &compared["differences"][0]["level"]),
        (&json!(false), &json!("concurrency 2"))
    );
}

#[tokio::test]
async fn ctrl_c_keeps_the_finished_levels() {
    let mut command = stress(&mock(), "--rate 1000,0.01 --requests 5");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(said.next_line().await.unwrap().unwrap().starts_with("1000/s: 5 requests"));
    signal(child.id().unwrap(), "INT").await;
    let output = child.wait_with_output().await.unwrap();
    let report = json_of(&output);
    assert!(!output.status.success() && report["interrupted"] == true);
    assert_eq!(report["levels"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn what_cannot_run_fails_at_once_with_its_cause() {
    let url = mock();
    for (url, flags, expected) in [
        (format!("http://{}", free_address()).as_str(), "", "cannot reach http://"),
        (&format!("grpc://{}", free_address()), "", "cannot reach grpc://"),
        (&url, "--ttft-budget 0", "--ttft-budget: must be from"),
        (&url, "--out report.txt", "must end in .json, .csv or .html"),
        (&url, "--out /absent/report.json", "--out: cannot write"),
    ] {
        let said = fail(&mut stress(url, flags)).await;
        assert!(said.contains(expected), "{said}");
    }
    let mut keyed = stress(&url, "--kind check --model fault=echo_key --api-key-env KEY");
    let output = keyed.env("KEY", "hunter2").output().await.unwrap();
    assert!(!output.status.success() && !json_of(&output).to_string().contains("hunter2"));
    assert!(stderr(&output).contains("HTTP 401: Bearer [key]"), "{}", stderr(&output));
}

#[tokio::test]
async fn a_real_replica_gets_exact_lengths_and_nothing_from_its_cache_unless_asked() {
    let model = TinyModel::llama(1);
    let server = Server::serve(&[model.name(), "--threads", "1"]).await;
    for (scheme, api) in [("http", "completions"), ("http", "chat"), ("grpc", "completions"), ("grpc", "chat")] {
        let flags = format!(
            "--api {api} --concurrency 1,4 --requests 4 --input-tokens 96 --rechecks 2 --tokenizer {}",
            model.name()
        );
        let run =
            async |more: &[&str]| report(stress(&format!("{scheme}://{}", server.address), &flags).args(more)).await;
        let (first, second) = (run(&[]).await, run(&[]).await);
        assert_eq!(first["setup"]["workload_sha256"], second["setup"]["workload_sha256"]);
        assert_eq!(first["setup"]["model_revision"].as_str().unwrap().len(), 40);
        for level in [first, second].iter().flat_map(|report| report["levels"].as_array().unwrap()) {
            let lengths =
                [("input_tokens", "min"), ("input_tokens", "max"), ("output_tokens", "min"), ("output_tokens", "max")];
            assert_eq!(
                lengths.map(|(tokens, end)| number(&level[tokens][end])),
                [96.0, 96.0, 64.0, 64.0],
                "{scheme} {api}"
            );
            // The template's opening has up to 9 tokens, and the token after it may match by chance.
            assert!(number(&level["cache_hit_rate"]) * 96.0 < 12.0, "{scheme} {api}: {level}");
            assert_eq!([&level["consistency"]["requests"], &level["consistency"]["changed_outputs"]], [2, 0]);
            assert!(number(&level["compute_ms"]["mean"]) > 0.0 && number(&level["peak_memory_bytes"]) > 0.0);
        }
        run(&["--allow-cache"]).await;
        assert!(number(&run(&["--allow-cache"]).await["levels"][0]["cache_hit_rate"]) > 0.8);
    }
}

#[tokio::test]
async fn files_of_conversations_and_of_questions_run_on_a_real_replica() {
    let (model, folder) = (TinyModel::llama(1), TempDir::new().unwrap());
    let server = Server::serve(&[model.name(), "--threads", "1"]).await;
    let run = async |row: Value, flags: &str| {
        std::fs::write(folder.path().join("rows.jsonl"), row.to_string()).unwrap();
        report(stress(&server.address, flags).args(["--workload", "rows.jsonl"]).current_dir(&folder)).await
    };
    let turns = [("human", "Tell me about the long river, please."), ("gpt", "No."), ("human", "Why?")];
    let chat =
        json!({"conversations": turns.map(|(from, value)| json!({"from": from, "value": value})), "max_tokens": 4});
    assert!(number(&run(chat.clone(), "--kind check").await["levels"][0]["cache_hit_rate"]) < 0.15);
    assert!(number(&run(chat, "--kind check --turns 2").await["levels"][0]["cache_hit_rate"]) > 0.3);

    let decide = json!({"state": "It rains.", "questions": [{"text": "Is it wet?", "yes_no": {}}]});
    let capacity = run(decide.clone(), "--kind questions --questions 1,16 --requests 3").await;
    assert_eq!(capacity["capacity"]["most_questions"], 16);
    let expected = json!({"requests": 24, "changed_outputs": 0, "decisions": 24, "label_flips": 0, "max_probability_difference": 0.0});
    assert_eq!(capacity["levels"][1]["consistency"], expected);
    assert!(number(&run(decide, "--rate 50 --requests 5").await["levels"][0]["decisions_per_second"]) > 0.0);
}

#[tokio::test]
async fn a_probe_starts_an_engine_and_gives_the_root_cause_of_a_refusal() {
    let (model, address) = (TinyModel::llama(1), free_address());
    let probe = async || {
        let engine = ["--", env!("CARGO_BIN_EXE_gauntlet"), "serve", model.name(), "--listen", &address];
        report(stress(&format!("http://{address}"), "--kind probe --ignore-eos").args(engine)).await["probe"].take()
    };
    assert_eq!(probe().await["outcome"], "supported");
    assert!(tokio::net::TcpStream::connect(&address).await.is_err());

    model.set("config.json", "model_type", json!("moth"));
    model.set("config.json", "architectures", json!(["MothForCausalLM"]));
    let refused = probe().await;
    assert_eq!(refused["outcome"], "unsupported");
    assert!(refused["cause"].as_str().unwrap().to_lowercase().contains("moth"), "{refused}");
    assert_eq!(refused["log"][0], refused["cause"]);
}

#[tokio::test]
async fn the_rpc_streams_levels_and_loads_only_the_servers_that_it_may() {
    let (allowed, model) = (mock(), TinyModel::llama(1));
    let platform = Platform::start(&[("GAUNTLET_STRESS_HOSTS", allowed.trim_start_matches("http://"))]).await;
    let submission = platform.deploy(model.name()).await;
    let profile = submission.latency_profile.unwrap();
    assert!(profile.other_processor_share.is_some() && profile.report.unwrap().levels[0].latency_ms.is_some());

    let run = async |target| {
        let workload = Some(Workload { input_tokens: Some(16), output_tokens: Some(4), ..Workload::default() });
        let plan = Some(StressPlan { concurrency: vec![1, 2], requests: Some(4), workload, ..StressPlan::default() });
        let events =
            platform.server.channel.stress().run_stress(RunStressRequest { target: Some(target), plan }).await?;
        futures::TryStreamExt::try_collect::<Vec<_>>(events.into_inner()).await
    };
    for target in
        [run_stress_request::Target::DeploymentId(submission.id.clone()), run_stress_request::Target::Url(allowed)]
    {
        let events = run(target).await.unwrap().into_iter().filter_map(|response| response.event);
        let (progress, results): (Vec<_>, Vec<_>) = events.partition(|event| matches!(event, Event::Progress(_)));
        let [Event::Level(one), Event::Level(two), Event::Report(report)] = &results[..] else { panic!("{results:?}") };
        assert!(!progress.is_empty() && report.levels.iter().eq([one, two]) && two.failed == 0);
    }
    let refusal = run(run_stress_request::Target::Url(mock())).await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::PermissionDenied);

    // The submission's best_of is 2, so each reply has twice the 8 tokens that were requested.
    for scheme in ["grpc", "http"] {
        let flags = format!("--model {} --kind check --api chat --input-tokens 32 --output-tokens 8", submission.id);
        let report = report(&mut stress(&format!("{scheme}://{}", platform.server.address), &flags)).await;
        assert_eq!(
            [&report["levels"][0]["output_tokens"]["min"], &report["levels"][0]["output_tokens"]["max"]],
            [16.0, 16.0]
        );
    }
}

#[tokio::test]
async fn a_profile_on_a_busy_machine_is_marked() {
    let (platform, model) = (Platform::start(&[("GAUNTLET_QUIET_WAIT", "1")]).await, TinyModel::llama(1));
    let spin = |_| Command::new("sh").args(["-c", "while :; do :; done"]).kill_on_drop(true).spawn().unwrap();
    let cores = std::fs::read_to_string("/proc/stat").unwrap().matches("\ncpu").count();
    let _busy: Vec<_> = (0..cores.div_ceil(2)).map(spin).collect();
    let id = platform.deploy(model.name()).await.id;
    assert!(platform.submission(&id).await.latency_profile.unwrap().under_contention);
    let shown = succeed(&mut platform.command(&["show", &id])).await;
    assert!(String::from_utf8_lossy(&shown.stdout).contains("under contention"));
}
