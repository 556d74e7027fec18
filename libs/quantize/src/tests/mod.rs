mod families;

use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;

use gauntlet_artifacts::Store;
use gauntlet_checkpoint::quantization::{Error as WeightsError, Quantized, coding};
use gauntlet_checkpoint::{Checkpoint, Dtype, Format, MANIFEST_FILE, Storage, WEIGHTS_FILE};
use gauntlet_cpu::{Cpu, Kernels};
use gauntlet_proto::v1::{ChatRequest, ChatSettings, Formatter, QuantizationSettings, Turn};
use gauntlet_testkit::{TinyModel, recorded_model, scale_tensor};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use super::*;
use crate::compensate::compensate;
use crate::hessian::{Factor, Hessian};
use crate::texts::Texts;

const DOWN: &str = "model.layers.1.mlp.down_proj";

fn cpu() -> Cpu {
    Cpu::new(Kernels::available()[0], NonZeroUsize::MIN).unwrap()
}

fn limit(max_mean_kl: f64) -> QuantizationSettings {
    QuantizationSettings { max_mean_kl: Some(max_mean_kl), ..Default::default() }
}

fn job(source: &Path, profile: &str, settings: QuantizationSettings) -> Job {
    let options = Options::resolve(profile, &settings, ChatSettings::default()).unwrap();
    Job {
        source: Checkpoint::open(source).unwrap(),
        source_revision: None,
        base_revision: None,
        reference: None,
        options,
    }
}

fn run_on(cpu: &Cpu, job: &Job) -> Result<(Made, TempDir), Error> {
    let out = TempDir::new().unwrap();
    Ok((job.run(cpu, &Destination::Folder(out.path().into()), &|_, _, _| Ok(()))?, out))
}

fn run(job: &Job) -> Result<(Made, TempDir), Error> {
    run_on(&cpu(), job)
}

fn make(source: &Path, profile: &str) -> (Made, TempDir) {
    run(&job(source, profile, limit(9.0))).unwrap()
}

fn refusal(job: &Job) -> Error {
    run(job).err().expect("it was not refused")
}

/// Whether a note is about `module`, and mentions each of `facts`.
fn is_note(note: &str, module: &str, facts: &[&str]) -> bool {
    note.strip_prefix(module).is_some_and(|rest| facts.iter().all(|fact| rest.contains(fact)))
}

fn mean_kl(made: &Made) -> f64 {
    made.report.divergence.as_ref().unwrap().mean_kl
}

fn files(folder: &Path) -> Vec<(std::ffi::OsString, Vec<u8>)> {
    let mut files: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(Result::unwrap)
        .map(|file| (file.file_name(), fs::read(file.path()).unwrap()))
        .collect();
    files.sort();
    files
}

/// Random inputs whose channels differ in size and mostly move together, as real ones do.
fn correlated(rng: &mut impl RngExt, tokens: usize, size: usize) -> Vec<f32> {
    let sizes: Vec<f32> = (0..size).map(|_| rng.random_range(-2.0f32..2.0).powi(3)).collect();
    let token = |_| {
        let common: [f32; 5] = std::array::from_fn(|_| rng.random_range(-1.0..1.0));
        (0..size)
            .map(|channel| sizes[channel] * (common[channel % 5] + rng.random_range(-0.2..0.2)))
            .collect::<Vec<_>>()
    };
    (0..tokens).flat_map(token).collect()
}

fn hessian(inputs: &[f32], size: usize) -> Hessian {
    Hessian::of_inputs(cpu().kernels(), inputs, size)
}

fn factor(inputs: &[f32], size: usize, group: usize) -> Option<Factor> {
    Factor::of(cpu().kernels(), &hessian(inputs, size), group)
}

/// The compensated matrix, and the rounded one.
fn both_ways(factor: &Factor, weights: &[f32], group: usize) -> [Quantized; 2] {
    let (size, coding) = (factor.order.len(), coding(Format::Int4, group, factor.order.len()));
    let read = |row: usize, out: &mut [f32]| out.copy_from_slice(&weights[row * size..][..size]);
    let rows = weights.len() / size;
    [compensate(cpu().kernels(), factor, coding, rows, read), Quantized::round(coding, rows, size, read).unwrap()]
}

fn output_error(matrix: &Quantized, weights: &[f32], inputs: &[f32]) -> f64 {
    let size = matrix.columns;
    let error = |row: usize, input: &[f32]| -> f64 {
        (0..size).map(|at| f64::from(matrix.weight(row, at) - weights[row * size + at]) * f64::from(input[at])).sum()
    };
    inputs.chunks(size).map(|input| (0..matrix.rows).map(|row| error(row, input).powi(2)).sum::<f64>()).sum()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, ..ProptestConfig::default() })]

    #[test]
    fn compensation_beats_rounding_on_inputs_that_it_has_not_seen(
        seed: u64, rows in 8..70usize, groups in 1..5usize, group in prop::sample::select(vec![32, 64]), exponent in -8..8,
    ) {
        let (mut rng, size) = (Xoshiro256PlusPlus::seed_from_u64(seed), groups * group);
        let weights: Vec<f32> = (0..rows * size).map(|_| rng.random_range(-1.0f32..1.0).powi(3) * 10f32.powi(exponent)).collect();
        let inputs = correlated(&mut rng, 2200, size);
        let (seen, unseen) = inputs.split_at(2100 * size);
        let [compensated, rounded] = both_ways(&factor(seen, size, group).unwrap(), &weights, group);
        prop_assert!(compensated.codes.iter().all(|code| (-8..=7).contains(code)));
        prop_assert!(compensated.scales.iter().all(|scale| scale.is_normal() && scale.to_bits() & 0xffff == 0));
        prop_assert!(output_error(&compensated, &weights, unseen) < 0.25 * output_error(&rounded, &weights, unseen));
    }
}

#[test]
fn identical_inputs_with_a_dead_channel_are_damped_and_zero_or_tiny_groups_get_finite_scales() {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    let mut input = correlated(&mut rng, 1, 128);
    input[7] = 0.0;
    let factor = factor(&input.repeat(50), 128, 32).unwrap();
    let weights: Vec<f32> = (0..128 * 4).map(|_| rng.random_range(-1.0..1.0)).collect();
    let [compensated, rounded] = both_ways(&factor, &weights, 32);
    assert!(output_error(&compensated, &weights, &input) < 0.1 * output_error(&rounded, &weights, &input));
    assert!((0..128).all(|column| (compensated.weight(0, column) - weights[column]).abs() < 0.5));

    for weight in [0.0, 1e-30, 1e-8] {
        let [matrix, _] = both_ways(&factor, &[weight; 128], 32);
        assert!(matrix.scales.iter().all(|scale| scale.is_normal()));
        assert!((0..128).all(|column| (matrix.weight(0, column) - weight).abs() <= weight));
    }
}

#[test]
fn a_layer_whose_inputs_are_all_zero_is_rounded_and_the_report_says_so() {
    let model = TinyModel::wide_llama(1);
    model.change_tensor("model.layers.1.mlp.up_proj.weight", |weights| weights.values.fill(0.0));
    let notes = make(model.path(), "int4").0.report.notes;
    assert!(matches!(&notes[..], [note] if is_note(note, DOWN, &["rounded"])), "{notes:?}");
}

#[test]
fn a_group_that_does_not_divide_is_named_with_what_it_got_instead() {
    let model = TinyModel::wide_llama(1);
    let (made, _) =
        run(&job(model.path(), "int4", QuantizationSettings { group_size: Some(64), ..limit(9.0) })).unwrap();
    let notes = made.report.notes;
    assert!(is_note(&notes[0], "model.layers.0.mlp.down_proj", &["1 more", "64", "96", "32"]), "{notes:?}");
    let notes = make(TinyModel::llama(1).path(), "int4").0.report.notes;
    assert!(is_note(&notes[0], "model.layers.0.self_attn.q_proj", &["9 more", "32", "40", "int8"]), "{notes:?}");
}

#[test]
fn each_profile_loses_more_as_it_gets_smaller_and_more_bits_lose_less() {
    let model = TinyModel::wide_llama(1);
    let [none, int8, fp8, int4] = ["none", "int8", "fp8", "int4"].map(|profile| make(model.path(), profile).0);
    let (mixed, out) =
        run(&job(model.path(), "int4", QuantizationSettings { layer_bits: Some(6.5), ..limit(9.0) })).unwrap();
    assert_eq!((mean_kl(&none), none.report.divergence.as_ref().unwrap().top1_agreement), (0.0, 1.0));
    let losses = [&none, &int8, &fp8, &int4].map(mean_kl);
    assert!(losses.is_sorted_by(|a, b| a < b) && 10.0 * losses[1] < losses[2], "{losses:?}");
    assert!(mean_kl(&mixed) < 0.6 * mean_kl(&int4) && (int4.size_bytes..int8.size_bytes).contains(&mixed.size_bytes));

    let artifact = Checkpoint::open(out.path()).unwrap();
    let (mut bits, mut weights) = (0, 0);
    for dense in artifact.network().blocks().into_iter().flatten().flatten() {
        let Storage::Codes(coding) = artifact.storage(dense) else { panic!("{} is not quantized", dense.module) };
        (bits, weights) = (
            bits + 8 * gauntlet_checkpoint::quantization::coded_bytes(dense, coding),
            weights + dense.rows * dense.columns,
        );
    }
    assert!((6.0..=6.5).contains(&(bits as f64 / weights as f64)));
}

#[test]
fn fp8_is_measured_with_the_activations_that_a_gpu_rounds_too() {
    let made = make(TinyModel::wide_llama(1).path(), "fp8").0;
    let note = made.report.notes.iter().find(|note| note.contains("sm_89")).unwrap();
    let weights_alone: f64 = note.rsplit(' ').next().unwrap().parse().unwrap();
    assert!((1.2..3.0).contains(&(mean_kl(&made) / weights_alone)), "{} {note}", mean_kl(&made));
}

#[test]
fn a_chat_models_embedding_is_stored_in_floats_and_served_and_counted_as_int8() {
    let model = TinyModel::wide_llama(1);
    let (made, out) = make(model.path(), "int8");
    let (source, artifact) = (Checkpoint::open(model.path()).unwrap(), Checkpoint::open(out.path()).unwrap());
    let embedding = artifact.network().embedding();
    assert_eq!(artifact.storage(embedding), source.storage(embedding));
    let served = Profile::Int8.codings(&artifact, &[embedding], false);
    assert_eq!(served, Some(vec![coding(Format::Int8, 64, embedding.columns)]));
    assert_eq!((made.size_bytes, made.report.notes.len()), (Profile::Int8.size_of(&source), 0));

    let notes = run(&job(&recorded_model("../format-2"), "", limit(9.0))).unwrap().0.report.notes;
    assert!(notes.iter().any(|note| is_note(note, "model.embed_tokens", &["vLLM"])), "{notes:?}");
}

#[test]
fn the_bytes_follow_content_and_settings_but_not_place_kernels_or_threads() {
    let (model, copy) = (TinyModel::wide_llama(1), TinyModel::wide_llama(1));
    let other_cpu = Cpu::new(Kernels::Portable, NonZeroUsize::new(3).unwrap()).unwrap();
    let settings = || QuantizationSettings { layer_bits: Some(5.5), ..limit(9.0) };
    let (made, out) = run(&job(model.path(), "int4", settings())).unwrap();
    let (again, out_again) = run_on(&other_cpu, &job(copy.path(), "int4", settings())).unwrap();
    assert!(made.key == again.key && files(out.path()) == files(out_again.path()));
    assert!(safetensors::SafeTensors::deserialize(&fs::read(out.path().join(WEIGHTS_FILE)).unwrap()).is_ok());

    let int8 = make(model.path(), "int8").0.key;
    assert_eq!(int8, run(&job(model.path(), "", limit(8.0))).unwrap().0.key);
    assert_ne!(int8, make(TinyModel::wide_llama(2).path(), "int8").0.key);
    assert_ne!(made.key, make(model.path(), "int4").0.key);
}

#[test]
fn auto_takes_the_smallest_that_passes_and_a_failure_leaves_no_folder() {
    let model = TinyModel::wide_llama(1);
    for (index, profile) in ["int4", "fp8", "int8"].into_iter().enumerate() {
        let (made, _) = run(&job(model.path(), "auto", limit(mean_kl(&make(model.path(), profile).0)))).unwrap();
        assert_eq!((made.profile.to_string().as_str(), made.passed_over.len()), (profile, index));
    }
    let parent = TempDir::new().unwrap();
    let destination = Destination::Folder(parent.path().join("out"));
    let error = job(model.path(), "auto", limit(0.0)).run(&cpu(), &destination, &|_, _, _| Ok(())).err().unwrap();
    assert!(matches!(error, Error::Rejected { profile: Profile::Int8, .. }) && !error.is_transient(), "{error}");
    assert!(files(parent.path()).is_empty());
}

#[test]
fn a_copy_with_one_layers_scales_times_ten_is_refused_by_its_hash_or_by_the_gate() {
    let model = TinyModel::wide_llama(1);
    let (made, artifact) = make(model.path(), "int8");
    assert_eq!(make(artifact.path(), "").0.report.divergence, made.report.divergence);
    scale_tensor(artifact.path(), &format!("{DOWN}.weight_scale"), 10.0);
    let error = refusal(&job(artifact.path(), "", limit(9.0)));
    assert!(matches!(error, Error::Checkpoint(gauntlet_checkpoint::Error::Altered(file)) if file == WEIGHTS_FILE));

    fs::remove_file(artifact.path().join(MANIFEST_FILE)).unwrap();
    assert_eq!(make(artifact.path(), "").0.report.divergence, None);
    let reference = Checkpoint::open(model.path()).ok();
    let error = refusal(&Job { reference, ..job(artifact.path(), "", Default::default()) });
    assert!(
        matches!(&error, Error::Rejected { limit: 0.01, found, .. } if found.worst_layers[0].name == DOWN),
        "{error}"
    );
    assert!(error.to_string().contains(DOWN), "{error}");
}

#[test]
fn a_checkpoint_that_came_quantized_keeps_its_bytes_and_its_profile() {
    let model = TinyModel::wide_llama(1);
    for profile in ["int8", "fp8", "int4"] {
        let (made, first) = make(model.path(), profile);
        fs::remove_file(first.path().join(MANIFEST_FILE)).unwrap();
        let reference = Checkpoint::open(model.path()).ok();
        let (again, second) = run(&Job { reference, ..job(first.path(), "auto", limit(9.0)) }).unwrap();
        assert_eq!((again.profile, &again.report.divergence), (made.profile, &made.report.divergence));
        assert!(
            fs::read(first.path().join(WEIGHTS_FILE)).unwrap() == fs::read(second.path().join(WEIGHTS_FILE)).unwrap()
        );
        let error = refusal(&job(first.path(), "none", limit(9.0)));
        let Error::Weights(WeightsError::AlreadyQuantized { stored, wanted }) = error else { panic!("{error}") };
        assert_eq!((stored, wanted), (made.profile, Profile::None));

        let reference = Checkpoint::open(TinyModel::llama(1).path()).ok();
        let error = refusal(&Job { reference, ..job(first.path(), "", limit(9.0)) });
        assert!(matches!(error, Error::Invalid(invalid) if invalid.0.starts_with("reference_model:")));
    }
}

#[test]
fn a_report_that_came_with_a_model_is_marked_and_judges_that_model_alone() {
    let ((made, artifact), data) = (make(TinyModel::wide_llama(1).path(), "int4"), TempDir::new().unwrap());
    let submit = |profile, settings| {
        let store = Destination::Store(Store::new(data.path()));
        job(artifact.path(), profile, settings).run(&cpu(), &store, &|_, _, _| Ok(()))
    };
    let brought = submit("", limit(9.0)).unwrap().report;
    assert_eq!(brought.divergence, made.report.divergence);
    assert_eq!(brought.notes.last().unwrap(), recipe::BROUGHT);

    let path = artifact.path().join(MANIFEST_FILE);
    let mut manifest: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest["report"]["divergence"]["mean_kl"] = 0.1.into();
    fs::write(&path, manifest.to_string()).unwrap();
    assert_eq!(mean_kl(&submit("int4", QuantizationSettings::default()).unwrap()), 0.1);
    assert!(matches!(submit("auto", QuantizationSettings::default()), Err(Error::Rejected { limit: 0.05, .. })));

    fs::remove_file(path).unwrap();
    let unknown = submit("", limit(0.0)).unwrap().report;
    assert!(unknown.divergence.is_none() && unknown.notes.last().unwrap() == recipe::UNKNOWN);
}

#[test]
fn every_family_goes_through_the_gate_and_a_classifier_is_calibrated_too() {
    for name in ["gemma2", "gpt2", "qwen3", "bert", "llama-reward"] {
        let report = make(&recorded_model(name), "fp8").0.report;
        let found = report.divergence.unwrap();
        assert!(found.mean_kl > 0.0 && found.mean_kl < 0.05 && found.worst_layers.len() == 5, "{name}: {found:?}");
    }
    let (made, _) = make(&recorded_model("bert"), "int4");
    assert!(made.report.calibration_tokens > 0 && made.report.perplexity.is_none());
}

#[test]
fn nan_is_rejected_by_its_tensor_whether_quantized_or_not() {
    for (name, profile) in
        [(format!("{DOWN}.weight"), "int8"), (format!("{DOWN}.weight"), "int4"), ("model.norm.weight".into(), "fp8")]
    {
        let model = TinyModel::wide_llama(1);
        model.change_tensor(&name, |weights| weights.values[3] = f32::NAN);
        let error = refusal(&job(model.path(), profile, limit(9.0)));
        assert!(matches!(&error, Error::Weights(WeightsError::NotFinite(tensor)) if *tensor == name), "{error}");
    }
}

#[test]
fn the_store_does_the_work_once_keeps_a_failure_and_replaces_what_is_damaged() {
    let (model, data) = (TinyModel::wide_llama(1), TempDir::new().unwrap());
    let store = Store::new(data.path());
    let into_store =
        |max| job(model.path(), "int8", limit(max)).run(&cpu(), &Destination::Store(store.clone()), &|_, _, _| Ok(()));
    assert!(matches!(into_store(0.0), Err(Error::Rejected { .. })));
    let made = into_store(9.0).unwrap();
    let whole = files(&store.path(&made.key));
    scale_tensor(&store.path(&made.key), &format!("{DOWN}.weight_scale"), 10.0);
    assert_eq!((made.reused, into_store(9.0).unwrap().reused), (true, false));
    assert!(files(&store.path(&made.key)) == whole);
}

#[test]
fn work_that_nobody_waits_for_stops_and_leaves_nothing() {
    let (model, parent) = (TinyModel::wide_llama(1), TempDir::new().unwrap());
    let progress =
        |activity: &str, done, _| if (activity, done) == ("calibrating", 3) { Err(Error::Abandoned) } else { Ok(()) };
    let result =
        job(model.path(), "int4", limit(9.0)).run(&cpu(), &Destination::Folder(parent.path().join("out")), &progress);
    assert!(matches!(result, Err(Error::Abandoned)) && files(parent.path()).is_empty());
}

#[test]
fn a_users_conversations_go_through_their_formatter_and_never_to_both_sides() {
    let model = TinyModel::wide_llama(1);
    let turn = |message: String| Turn { sender: "User".into(), message };
    let exported = |index: usize| {
        let history = (0..2 + index % 2).map(|at| turn(format!("chat {:03} turn {at}", index / 2))).collect();
        ChatRequest { chat_history: history, ..Default::default() }
    };
    let settings = QuantizationSettings { conversations: (0..60).map(exported).collect(), ..Default::default() };
    let [memory_template, prompt_template] = [Some(String::new()), Some(String::new())];
    let formatter =
        Formatter { memory_template, prompt_template, user_template: Some("@{message}".into()), ..Default::default() };
    let options =
        Options::resolve("int4", &settings, ChatSettings { generation_params: None, formatter: Some(formatter) })
            .unwrap();
    let Texts { calibration, gate } = Texts::read(&Checkpoint::open(model.path()).unwrap(), &options).unwrap();

    let tokenizer = gauntlet_text::Tokenizer::load(model.path()).unwrap();
    let [seen, unseen] = [&calibration, &gate].map(|text| {
        let texts = text.passages.iter().map(|passage| tokenizer.decode(&passage.tokens).unwrap());
        texts.filter_map(|text| Some(text.split_once("@chat ")?.1[..3].to_owned())).collect::<Vec<_>>()
    });
    assert!(seen.len() + unseen.len() == 60 && !unseen.is_empty() && unseen.iter().all(|chat| !seen.contains(chat)));
    assert!(gate.passages.iter().all(|passage| !calibration.passages.contains(passage)));
    assert!(calibration.own_tokens > 0 && calibration.tokens() >= 12_288 && gate.tokens() >= 2048);
}

#[test]
fn a_bad_setting_is_named() {
    let none = QuantizationSettings::default;
    for (profile, settings, field, value) in [
        ("int3", none(), "quantization:", "int3"),
        ("int8", limit(f64::NAN), "max_mean_kl:", "NaN"),
        ("int8", QuantizationSettings { layer_bits: Some(5.0), ..none() }, "layer_bits:", "int4"),
        ("int4", QuantizationSettings { layer_bits: Some(4.2), ..none() }, "layer_bits:", "4.5"),
        ("auto", QuantizationSettings { group_size: Some(48), ..none() }, "group_size:", "48"),
    ] {
        let said = Options::resolve(profile, &settings, ChatSettings::default()).unwrap_err().0;
        assert!(said.starts_with(field) && said.contains(value), "{said}");
    }
}

#[test]
fn a_quantized_checkpoint_that_lacks_a_shard_or_its_scheme_is_named() {
    let (_, out) = make(TinyModel::wide_llama(1).path(), "int4");
    let rejection = || Checkpoint::open(out.path()).unwrap_err();
    let [_, second] = gauntlet_testkit::shard(out.path());
    assert_eq!(
        Checkpoint::open(out.path()).unwrap().tensor(&format!("{DOWN}.weight_packed")).unwrap().dtype(),
        Dtype::I32
    );
    let config = fs::read_to_string(out.path().join("config.json")).unwrap();
    fs::write(out.path().join("config.json"), config.replace("\"group_size\": 32", "\"group_size\": 16")).unwrap();
    let gauntlet_checkpoint::Error::Tensor { name, problem } = rejection() else { panic!("{}", rejection()) };
    assert!(name.ends_with("q_proj.weight_packed") && problem.contains("[64, 8]") && problem.contains("[64, 2]"));
    fs::remove_file(out.path().join(second)).unwrap();
    assert!(matches!(rejection(), gauntlet_checkpoint::Error::MissingFile(file) if file == second));
}
