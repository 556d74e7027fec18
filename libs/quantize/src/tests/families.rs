//! Mixtures of experts, hybrids and Gemma 3, with rows that divide into int4's groups.

use std::collections::BTreeMap;
use std::sync::Mutex;

use gauntlet_checkpoint::quantization::Profile;
use gauntlet_checkpoint::{Architecture, CONFIG_FILE, QUANTIZATION_CONFIG};
use gauntlet_testkit::Weights;
use gauntlet_text::Passage;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use super::*;
use crate::plan::Plan;
use crate::streamed::Runner;
use crate::survey::survey;
use crate::texts::Text;

const EXPERTS: &str = "model.layers.1.block_sparse_moe.experts";

fn config_of(folder: &Path) -> Value {
    serde_json::from_slice(&fs::read(folder.join(CONFIG_FILE)).unwrap()).unwrap()
}

/// A recorded model with wider layers and new random weights.
fn wide(name: &str) -> TinyModel {
    let model = TinyModel::recorded(name);
    let sizes = ["hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"];
    sizes.into_iter().for_each(|field| model.set(CONFIG_FILE, field, json!(32)));
    ["head_dim", "linear_value_head_dim"].into_iter().for_each(|field| model.set(CONFIG_FILE, field, json!(16)));
    let (network, mut rng) = (Architecture::parse(&config_of(model.path())).unwrap().network, seeded(1));
    let matrices = network.matrices().map(|dense| (dense.weight(), vec![dense.rows, dense.columns]));
    let tensors = matrices.chain(network.vectors()).map(|(name, shape)| {
        // With a quick decay, a DeltaNet's normalised output flips at the least change.
        let centres = [("norm.weight", 0.5), ("A_log", -4.0)];
        let centre = centres.into_iter().find(|(end, _)| name.ends_with(end)).map_or(0.0, |(_, centre)| centre);
        let values = (0..shape.iter().product()).map(|_| centre + rng.random_range(-0.3..0.3)).collect();
        (name, Weights { shape, values })
    });
    model.write_tensors(WEIGHTS_FILE, &tensors.collect());
    model
}

fn seeded(seed: u64) -> Xoshiro256PlusPlus {
    Xoshiro256PlusPlus::seed_from_u64(seed)
}

/// The format of each stack in the blocks, by its first module. This also checks that a stack has only one.
fn formats(folder: &Path) -> BTreeMap<String, Format> {
    let artifact = Checkpoint::open(folder).unwrap();
    let of_stack = |stack: gauntlet_checkpoint::Stack<'_>| {
        let Storage::Codes(coding) = artifact.storage(stack[0]) else { panic!("{} is in floats", stack[0].module) };
        assert!(stack.iter().all(|dense| artifact.storage(dense) == Storage::Codes(coding)));
        (stack[0].module.clone(), coding.format)
    };
    artifact.network().blocks().into_iter().flatten().map(of_stack).collect()
}

#[test]
fn a_mixture_has_a_higher_default_limit_than_a_dense_model() {
    let limit = |name| run(&job(&recorded_model(name), "int8", QuantizationSettings::default())).unwrap().0.limit;
    assert_eq!(["granite", "granite-moe"].map(limit), [0.01, 0.04]);
}

#[test]
fn a_streamed_pass_computes_what_transformers_does() {
    let recorded: Value = serde_json::from_slice(&fs::read(recorded_model("../transformers.json")).unwrap()).unwrap();
    for name in ["qwen3.5-moe", "granite-moe-shared", "mixtral"] {
        let prompt = &recorded["models"][format!("tiny/{name}")]["prompts"][0];
        let tokens: Vec<u32> = serde_json::from_value(prompt["ids"].clone()).unwrap();
        let logprobs: Vec<f64> = serde_json::from_value(prompt["logprobs"].clone()).unwrap();
        let passages = vec![Passage { segments: vec![0; tokens.len()], tokens }; 2];
        let text = Text { passages, ..Text::default() };
        let (model, cpu) = (Checkpoint::open(&recorded_model(name)).unwrap(), cpu());
        let found =
            gate::measure(Runner { cpu: &cpu, progress: &|_, _, _| Ok(()) }, &model, None, None, &text).unwrap();
        let difference = found.perplexity.unwrap().ln() + logprobs.iter().sum::<f64>() / logprobs.len() as f64;
        assert!(difference.abs() < 1e-3, "{name}: {difference}");
    }
}

#[test]
fn a_hybrid_a_mixture_and_gemma_3_pass_the_gate_of_every_profile() {
    for name in ["qwen3.5-moe", "granite-moe", "gemma3"] {
        let model = wide(name);
        let made = ["none", "int8", "fp8", "int4"].map(|it| run(&job(model.path(), it, limit(0.5))).unwrap());
        let losses = made.each_ref().map(|(made, _)| mean_kl(made));
        assert!(losses[0] == 0.0 && losses.is_sorted_by(|a, b| a < b), "{name}: {losses:?}");
        for ((_, out), format) in made[1..].iter().zip([Format::Int8, Format::Fp8, Format::Int4]) {
            assert!(formats(out.path()).values().all(|found| *found == format), "{name}");
            let artifact = Checkpoint::open(out.path()).unwrap();
            let mut steering = artifact.network().matrices().filter(|dense| !dense.quantizable);
            assert!(steering.all(|dense| artifact.storage(dense) == Storage::Float(Dtype::F32)), "{name}");
        }
        let (auto, _) = run(&job(model.path(), "auto", limit(losses[2]))).unwrap();
        assert_eq!((auto.profile, auto.passed_over.len()), (Profile::Fp8, 1), "{name}");

        let (int4, out) = &made[3];
        let reference = Checkpoint::open(model.path()).ok();
        let (again, copy) = run(&Job { reference, ..job(out.path(), "", limit(9.0)) }).unwrap();
        assert_eq!(again.report.divergence, int4.report.divergence, "{name}");
        assert!(fs::read(out.path().join(WEIGHTS_FILE)).unwrap() == fs::read(copy.path().join(WEIGHTS_FILE)).unwrap());
    }
}

#[test]
fn the_harm_of_experts_is_that_of_their_update_to_the_residual_stream() {
    let harm = |model: &TinyModel| {
        let (Job { source, options, .. }, cpu) = (job(model.path(), "int4", limit(9.0)), cpu());
        let (plan, texts) = (Plan::new(&source, Profile::Int4, &options), Texts::read(&source, &options).unwrap());
        survey(Runner { cpu: &cpu, progress: &|_, _, _| Ok(()) }, &source, &plan, &texts.calibration.passages).unwrap()
    };
    // Experts that are all alike compute what one of them does, since their weights sum to 1.
    let (mixture, dense) = (wide("mixtral"), wide("mixtral"));
    let matrices = [("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")];
    let (mut alike, mut single) = (mixture.tensors(), mixture.tensors());
    single.retain(|name, _| !name.contains("block_sparse_moe"));
    for (layer, (own, usual)) in (0..2).flat_map(|layer| matrices.map(|names| (layer, names))) {
        let name = |expert| format!("model.layers.{layer}.block_sparse_moe.experts.{expert}.{own}.weight");
        let first = alike[&name(0)].clone();
        alike.extend((1..5).map(|expert| (name(expert), first.clone())));
        single.insert(format!("model.layers.{layer}.mlp.{usual}.weight"), first);
    }
    mixture.write_tensors(WEIGHTS_FILE, &alike);
    dense.write_tensors(WEIGHTS_FILE, &single);
    dense.set(CONFIG_FILE, "architectures", json!(["MistralForCausalLM"]));
    dense.set(CONFIG_FILE, "model_type", json!("mistral"));

    let (found, expected) = (harm(&mixture), harm(&dense));
    assert_eq!(found.len(), expected.len());
    for (own, usual) in [matrices[0], matrices[2]] {
        let ratio = found[&format!("{EXPERTS}.0.{own}")] / expected[&format!("model.layers.1.mlp.{usual}")];
        assert!((ratio - 1.0).abs() < 0.02, "{own}: {ratio}");
    }
}

#[test]
fn spare_bits_widen_whole_stacks_of_experts_and_progress_counts_their_matrices() {
    let (model, out, steps) = (wide("mixtral"), TempDir::new().unwrap(), Mutex::new(Vec::new()));
    let mut tensors = model.tensors();
    let loud = tensors.iter_mut().filter(|(name, _)| name.starts_with(EXPERTS) && name.ends_with("w2.weight"));
    loud.for_each(|(_, weights)| weights.values.iter_mut().for_each(|value| *value *= 30.0));
    model.write_tensors(WEIGHTS_FILE, &tensors);
    let progress = |activity: &str, done, total| {
        steps.lock().unwrap().extend((activity == "calibrating").then_some((done, total)));
        Ok(())
    };
    let job = job(model.path(), "int4", QuantizationSettings { layer_bits: Some(7.0), ..limit(9.0) });
    let made = job.run(&cpu(), &Destination::Folder(out.path().into()), &progress).unwrap();
    assert!(made.report.notes.iter().any(|note| note.contains("transformers")), "{:?}", made.report.notes);

    let formats = formats(out.path());
    assert_eq!(formats[&format!("{EXPERTS}.0.w2")], Format::Int8);
    assert_eq!(formats["model.layers.0.block_sparse_moe.experts.0.w1"], Format::Int4);
    let steps = steps.into_inner().unwrap();
    assert!(steps.is_sorted() && steps.last() == Some(&(37, 38)), "{steps:?}");
    let config = config_of(out.path())[QUANTIZATION_CONFIG].to_string();
    assert!(config.contains(r"re:model\\.layers\\.1\\.block_sparse_moe\\.experts\\.\\d+\\.w2$"), "{config}");
    assert_eq!(config.matches("experts").count(), 6);
}

#[test]
fn an_expert_with_few_tokens_or_none_does_no_worse_than_rounding_on_unseen_inputs() {
    let (mut rng, size) = (seeded(1), 128);
    let weights: Vec<f32> = (0..64 * size).map(|_| rng.random_range(-1.0f32..1.0).powi(3)).collect();
    let layer = correlated(&mut rng, 1400, size);
    let (layer, like_the_layer) = layer.split_at(1000 * size);
    let unlike_the_layer = correlated(&mut rng, 400, size);
    let uncorrelated: Vec<f32> = (0..400 * size).map(|_| rng.random_range(-1.0..1.0)).collect();
    let prior = hessian(layer, size);
    let ratio = |hessian: Hessian, unseen: &[f32]| {
        let [compensated, rounded] = both_ways(&Factor::of(cpu().kernels(), &hessian, 32).unwrap(), &weights, 32);
        output_error(&compensated, &weights, unseen) / output_error(&rounded, &weights, unseen)
    };
    for inputs in [like_the_layer, &unlike_the_layer, &uncorrelated] {
        for (tokens, prior) in
            [0, 1, 8, 64, 128].into_iter().flat_map(|tokens| [(tokens, None), (tokens, Some(&prior))])
        {
            let found = ratio(hessian(&inputs[..tokens * size], size).shrunk(prior), &inputs[128 * size..]);
            assert!(found < 1.0, "{tokens} tokens, {}: {found}", prior.is_some());
        }
    }
    assert!(ratio(hessian(&[], size).shrunk(Some(&prior)), like_the_layer) < 0.5);
    assert!(ratio(hessian(&uncorrelated[..64 * size], size), &uncorrelated[128 * size..]) > 1.5);
}

#[test]
fn experts_that_no_token_chooses_are_quantized_and_the_report_counts_them() {
    let model = wide("mixtral");
    // Of equal scores, the first two experts' win.
    model.change_tensor("model.layers.1.block_sparse_moe.gate.weight", |router| router.values.fill(0.0));
    let (made, out) = make(model.path(), "int4");
    let [calibration, gate] = &made.report.notes[..] else { panic!("{:?}", made.report.notes) };
    assert!(is_note(calibration, "3 of 10 ", &["3 saw none"]) && gate.contains("3 of the 10"), "{calibration} {gate}");

    let [source, artifact] = [model.path(), out.path()].map(|folder| Checkpoint::open(folder).unwrap());
    for dense in source.network().matrices().filter(|dense| dense.module.starts_with(&format!("{EXPERTS}.4."))) {
        let [exact, found] = [&source, &artifact].map(|checkpoint| {
            let mut row = [0.0; 32];
            checkpoint.matrix(dense).unwrap().read_row(5, &mut row);
            row
        });
        assert!(exact.iter().zip(found).all(|(exact, found)| (exact - found).abs() < 0.08), "{}", dense.module);
    }
}

#[test]
fn the_gate_names_the_stack_of_a_damaged_expert() {
    let model = wide("mixtral");
    let (_, artifact) = make(model.path(), "int8");
    fs::remove_file(artifact.path().join(MANIFEST_FILE)).unwrap();
    scale_tensor(artifact.path(), &format!("{EXPERTS}.3.w2.weight_scale"), 30.0);
    let reference = Checkpoint::open(model.path()).ok();
    let error = refusal(&Job { reference, ..job(artifact.path(), "", limit(1e-4)) });
    let Error::Rejected { found, .. } = error else { panic!("{error}") };
    assert_eq!(found.worst_layers[0].name, format!("{EXPERTS}.*.w2"));
    assert!(found.worst_layers[0].error > 1.0 && found.worst_layers[1].error < 0.05, "{found:?}");
}

#[test]
fn what_another_tool_left_in_floats_stays_so_unless_it_is_part_of_a_stack_and_then_the_report_says_so() {
    let model = wide("qwen3.5-moe");
    let (_, theirs) = make(model.path(), "int4");
    fs::remove_file(theirs.path().join(MANIFEST_FILE)).unwrap();
    let expert = "model.layers.2.mlp.experts.1.down_proj";
    let is_ignored = |name: &str| name.contains("linear_attn") || name.starts_with(expert);
    let files = [model.path(), theirs.path()].map(|folder| fs::read(folder.join(WEIGHTS_FILE)).unwrap());
    let [mut floats, mut codes] = files.each_ref().map(|file| SafeTensors::deserialize(file).unwrap().tensors());
    floats.retain(|(name, _)| is_ignored(name));
    codes.retain(|(name, _)| !is_ignored(name));
    fs::write(theirs.path().join(WEIGHTS_FILE), safetensors::serialize([floats, codes].concat(), None).unwrap())
        .unwrap();

    let warnings = Checkpoint::open(theirs.path()).unwrap().listing().warnings.clone();
    assert!(matches!(&warnings[..], [warning] if warning.contains(expert)), "{warnings:?}");
    let reference = Checkpoint::open(model.path()).ok();
    let (made, out) = run(&Job { reference, ..job(theirs.path(), "", limit(9.0)) }).unwrap();
    let first = expert.replace("experts.1", "experts.0");
    assert!(is_note(&made.report.notes[0], &first, &["4 more", "int8"]), "{:?}", made.report.notes);
    let artifact = Checkpoint::open(out.path()).unwrap();
    let mut delta_nets = artifact.network().matrices().filter(|dense| dense.module.contains("linear_attn"));
    assert!(delta_nets.all(|dense| artifact.storage(dense) == Storage::Float(Dtype::F32)));
}
