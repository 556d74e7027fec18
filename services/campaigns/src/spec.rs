//! Checks a campaign as it is given, and writes in its defaults.

use std::ops::RangeInclusive;
use std::path::{Component, Path};

use gauntlet_hub::Source;
use gauntlet_patch::Surface;
use gauntlet_proto::v1::{ApiProbe, CampaignSpec, EngineSpec, RaceWorkload, Thresholds};
use gauntlet_requests::{Invalid, in_range, max_bytes, one_line};
use gauntlet_spine::openai::COMPLETIONS;
use prost::Message;

pub const MAX_SEATS: usize = 32;
const MAX_NAME_BYTES: usize = 48;
const MAX_SPEC_BYTES: usize = 1 << 20;
const MAX_ITEMS: usize = 256;

fn require(holds: bool, problem: impl Into<String>) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid(problem.into())) }
}

fn fill<T>(field: &str, value: &mut Option<T>, default: T, range: RangeInclusive<T>) -> Result<(), Invalid>
where
    T: Copy + PartialOrd + std::fmt::Display + std::fmt::Debug,
{
    in_range(field, *value.get_or_insert(default), range).map(drop)
}

/// Checks a field whose default is not written in, since that would change the digests of stored specs.
fn check<T>(field: &str, value: Option<T>, range: RangeInclusive<T>) -> Result<(), Invalid>
where
    T: Copy + PartialOrd + std::fmt::Display + std::fmt::Debug,
{
    value.map_or(Ok(()), |value| in_range(field, value, range).map(drop))
}

fn lines(field: &str, texts: &[String], least: usize) -> Result<(), Invalid> {
    require(
        (least..=MAX_ITEMS).contains(&texts.len()),
        format!("{field}: must be a list of {least} to {MAX_ITEMS} strings"),
    )?;
    texts.iter().try_for_each(|text| one_line(field, text))
}

/// `may_use_network` is whether the repository may be a URL, and the engine have a command to fetch with.
pub fn complete(mut spec: CampaignSpec, may_use_network: bool) -> Result<CampaignSpec, Invalid> {
    max_bytes("spec", spec.encoded_len(), MAX_SPEC_BYTES)?;
    // The name is also that of the images' repository in a registry, which allows only these characters.
    let is_word =
        |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit());
    let problem = format!("name: must be up to {MAX_NAME_BYTES} small letters and digits, with single dashes between");
    require(spec.name.len() <= MAX_NAME_BYTES && spec.name.split('-').all(is_word), problem)?;
    one_line("model", &spec.model)?;
    spec.model =
        Source::parse(&spec.model).map_err(|error| Invalid(format!("model: {}: {error}", spec.model)))?.to_string();
    lines("allowed_paths", &spec.allowed_paths, 1)?;
    lines("forbidden_paths", &spec.forbidden_paths, 0)?;
    Surface::new(&spec.allowed_paths, &spec.forbidden_paths).map_err(Invalid)?;
    fill("round_entries", &mut spec.round_entries, 5, 1..=MAX_SEATS as u32)?;
    fill("round_wait_seconds", &mut spec.round_wait_seconds, 600, 0..=30 * 86_400)?;
    check("duel_seconds", spec.duel_seconds, 0..=7200)?;
    engine(spec.engine.get_or_insert_default(), may_use_network)
        .map_err(|Invalid(it)| Invalid(format!("engine.{it}")))?;
    workload(spec.workload.get_or_insert_default()).map_err(|Invalid(it)| Invalid(format!("workload.{it}")))?;
    thresholds(spec.thresholds.get_or_insert_default()).map_err(|Invalid(it)| Invalid(format!("thresholds.{it}")))?;
    probes(&mut spec.probes)?;
    Ok(spec)
}

fn engine(engine: &mut EngineSpec, may_use_network: bool) -> Result<(), Invalid> {
    one_line("repository", &engine.repository)?;
    let is_remote = engine.repository.starts_with("https://");
    require(
        !is_remote || !engine.repository.contains('@'),
        "repository: every reader sees it, so it may hold no user or password",
    )?;
    require(
        is_remote || !engine.repository.contains("://") && !engine.repository.is_empty(),
        "repository: must be an https URL or a folder",
    )?;
    if !is_remote {
        let folder = gauntlet_hub::allowed_folder(&engine.repository)
            .map_err(|error| Invalid(format!("repository: {}: {error}", engine.repository)))?;
        engine.repository = folder.display().to_string();
    }
    let field = if is_remote { "repository" } else { "fetch" };
    let needs_network = is_remote || !engine.fetch.is_empty();
    require(
        may_use_network || !needs_network,
        format!("{field}: it needs the network, and this platform has no --campaign-network"),
    )?;

    if engine.commit.is_empty() {
        engine.commit = "HEAD".into();
    }
    let is_name = engine.commit.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-/".contains(letter));
    let is_shortened =
        (7..40).contains(&engine.commit.len()) && engine.commit.bytes().all(|byte| byte.is_ascii_hexdigit());
    require(
        is_name && !is_shortened && engine.commit.len() <= 256,
        "commit: must be a full commit, a branch or a tag",
    )?;
    require(!engine.build.trim().is_empty(), "build: must be a shell command")?;
    require(!(engine.build.clone() + &engine.fetch).contains('\0'), "build: must not hold a NUL")?;
    lines("toolchains", &engine.toolchains, 0)?;
    require(
        engine.toolchains.iter().all(|folder| folder.starts_with('/') && !folder.contains(':')),
        "toolchains: each must be a whole path with no colon",
    )?;
    lines("start", &engine.start, 1)?;
    lines("outputs", &engine.outputs, 1)?;
    for output in &mut engine.outputs {
        *output = output.trim_start_matches("./").trim_end_matches('/').into();
        let is_inside =
            !output.is_empty() && Path::new(output).components().all(|part| matches!(part, Component::Normal(_)));
        require(is_inside && !output.ends_with("/."), "outputs: each must be a file or folder inside the repository")?;
    }
    for (name, value) in &engine.environment {
        let is_name = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        require(is_name, format!("environment: {name:.80} is not a variable's name"))?;
        one_line("environment", value)?;
    }

    let caps = engine.caps.get_or_insert_default();
    fill("caps.build_seconds", &mut caps.build_seconds, 1200, 1..=86_400)?;
    fill("caps.answer_seconds", &mut caps.answer_seconds, 120, 1..=3600)?;
    fill("caps.memory_mib", &mut caps.memory_mib, 8192, 16..=1 << 24)?;
    fill("caps.processes", &mut caps.processes, 1024, 8..=1 << 20)?;
    fill("caps.log_mib", &mut caps.log_mib, 16, 1..=1 << 20)?;
    fill("caps.disk_mib", &mut caps.disk_mib, 8192, 1..=1 << 24)
}

fn workload(workload: &mut RaceWorkload) -> Result<(), Invalid> {
    // With fewer turns, a bout would be mostly the engines' start.
    fill("prompts", &mut workload.prompts, 12, 4..=1000)?;
    fill("input_tokens", &mut workload.input_tokens, 256, 1..=131_072)?;
    fill("output_tokens", &mut workload.output_tokens, 64, 2..=4096)?;
    fill("temperature", &mut workload.temperature, 0.0, 0.0..=2.0)?;
    check("concurrency", workload.concurrency, 1..=256)?;
    check("candidates", workload.candidates, 1..=16)?;
    require(
        workload.candidate_count() == 1 || !workload.is_greedy(),
        "candidates: at temperature 0 they would all be the same",
    )?;
    require(workload.passages.iter().all(|text| !text.trim().is_empty()), "passages: one of them is empty")
}

fn thresholds(limits: &mut Thresholds) -> Result<(), Invalid> {
    fill("p99_first_token_ms", &mut limits.p99_first_token_ms, 2000.0, 0.0..=3.6e6)?;
    fill("p99_gap_ms", &mut limits.p99_gap_ms, 50.0, 0.0..=3.6e6)?;
    fill("min_mean_logprob", &mut limits.min_mean_logprob, -4.0, -1000.0..=0.0)?;
    fill("max_logprob_distance", &mut limits.max_logprob_distance, 1.5, 0.0..=1000.0)?;
    fill("min_rare_logprob", &mut limits.min_rare_logprob, -12.0, -1000.0..=0.0)?;
    fill("min_distinct_share", &mut limits.min_distinct_share, 0.15, 0.0..=1.0)?;
    check("least_gain", limits.least_gain, 0.0..=1.0)?;
    check("max_miss_share", limits.max_miss_share, 0.0..=1.0)?;
    // Nothing reads this, but it is part of the digests of stored specs.
    fill("max_baseline_drift", &mut limits.max_baseline_drift, 0.05, 0.0..=1.0)?;
    fill("lead_ratio", &mut limits.lead_ratio, 1.01, 1.0..=100.0)
}

fn probes(probes: &mut Vec<ApiProbe>) -> Result<(), Invalid> {
    if probes.is_empty() {
        let probe = |max_tokens: i32, same: &[&str]| ApiProbe {
            path: COMPLETIONS.into(),
            body: format!(
                r#"{{"model": "/model", "prompt": "Once upon a time", "max_tokens": {max_tokens}, "temperature": 0}}"#
            ),
            same: same.iter().map(|&pointer| pointer.into()).collect(),
        };
        *probes = vec![probe(2, &["/usage/prompt_tokens", "/usage/completion_tokens"]), probe(-7, &[])];
    }
    in_range("probes: number of probes", probes.len(), 1..=MAX_ITEMS)?;
    for (place, probe) in probes.iter().enumerate() {
        let is_path = probe.path.starts_with('/') && probe.path.bytes().all(|byte| byte.is_ascii_graphic());
        require(is_path, format!("probes[{place}].path: must be a path such as {COMPLETIONS}"))?;
        require(
            probe.same.iter().all(|it| it.starts_with('/')),
            format!("probes[{place}].same: each must be a JSON pointer such as /usage"),
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_field_is_named() {
        let engine = EngineSpec {
            repository: "/".into(),
            build: "make".into(),
            outputs: vec!["./out/".into()],
            start: vec!["out/a".into()],
            ..EngineSpec::default()
        };
        let good = CampaignSpec {
            name: "a-1".into(),
            model: "org/model".into(),
            allowed_paths: vec!["src".into()],
            engine: Some(engine),
            ..CampaignSpec::default()
        };
        assert_eq!(complete(good.clone(), false).unwrap().engine.unwrap().outputs, ["out"]);
        type Spoil = fn(&mut CampaignSpec, &mut EngineSpec);
        let cases: [(&str, Spoil); 12] = [
            ("name", |spec, _| spec.name = "A_1".into()),
            ("allowed_paths", |spec, _| spec.allowed_paths = vec!["[".into()]),
            ("engine.repository", |_, engine| engine.repository = "ssh://host/repo".into()),
            ("engine.repository", |_, engine| engine.repository = "https://host.test/repo".into()),
            ("engine.fetch", |_, engine| engine.fetch = "cargo fetch".into()),
            ("engine.commit", |_, engine| engine.commit = "a:b".into()),
            ("engine.outputs", |_, engine| engine.outputs = vec!["../home".into()]),
            ("engine.start", |_, engine| engine.start.clear()),
            ("workload.prompts", |spec, _| spec.workload.get_or_insert_default().prompts = Some(0)),
            ("workload.concurrency", |spec, _| spec.workload.get_or_insert_default().concurrency = Some(0)),
            ("workload.candidates", |spec, _| spec.workload.get_or_insert_default().candidates = Some(2)),
            ("thresholds.lead_ratio", |spec, _| spec.thresholds.get_or_insert_default().lead_ratio = Some(f64::NAN)),
        ];
        for (field, spoil) in cases {
            let (mut spec, mut engine) = (good.clone(), good.engine.clone().unwrap());
            spoil(&mut spec, &mut engine);
            let Invalid(said) = complete(CampaignSpec { engine: Some(engine), ..spec }, false).unwrap_err();
            assert!(said.starts_with(&format!("{field}: ")), "{said}");
        }
    }
}
