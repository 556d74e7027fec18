//! The files beside an artifact's weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::Path;

use gauntlet_checkpoint::{
    CONFIG_FILE, Checkpoint, DECISION_FILES, Dense, Format, HEAD_FILE, HEAD_MODULE, QUANTIZATION_CONFIG,
    QUANTIZATION_METHOD, ROUNDED_ON_LOAD, SUPPORT_FILES, WEIGHTS_FIELD,
};
use serde_json::{Map, Value, json};

use crate::Error;
use crate::mixture::around_expert_number;
use crate::plan::Plan;
use crate::writer::{is_packed, tied_embedding};

/// Unlike `fs::copy`, this does not copy a read-only file's permissions.
pub fn copy_file(source: &Path, file: &str, folder: &Path) -> io::Result<()> {
    io::copy(&mut File::open(source.join(file))?, &mut File::create(folder.join(file))?).map(drop)
}

pub fn write_support_files(folder: &Path, source: &Checkpoint, plan: &Plan) -> Result<(), Error> {
    let of_decision_model = DECISION_FILES.iter().filter(|_| source.decision_head().is_some());
    for file in SUPPORT_FILES.iter().filter(|file| source.folder().join(file).is_file()).chain(of_decision_model) {
        copy_file(source.folder(), file, folder)?;
    }
    if let Some(head) = source.trained_head() {
        fs::write(folder.join(HEAD_FILE), head.file())?;
    }
    let mut config = source.listing().config()?;
    config.as_object_mut().and_then(|fields| fields.shift_remove(WEIGHTS_FIELD));
    // Other engines choose the model by its class, which a trainer may have left out or given a wrapper's name.
    if source.architecture().classes.is_none() && source.architecture().is_causal() {
        config["architectures"] = json!([source.architecture().name]);
    }
    if !plan.codings.is_empty() {
        config[QUANTIZATION_CONFIG] = quantization_config(source, plan);
        if config["tie_word_embeddings"] == true && tied_embedding(source).is_none() {
            config["tie_word_embeddings"] = false.into();
        }
    }
    // An unchanged config keeps its bytes, and so its hash.
    let copied = serde_json::from_slice::<Value>(&fs::read(folder.join(CONFIG_FILE))?).ok();
    if !plan.codings.is_empty() || copied.as_ref() != Some(&config) {
        fs::write(folder.join(CONFIG_FILE), format!("{config:#}\n"))?;
    }
    Ok(())
}

fn layout(format: Format, in_block: bool) -> &'static str {
    match format {
        _ if is_packed(format, in_block) => "pack-quantized",
        Format::Fp8 => "float-quantized",
        _ => "naive-quantized",
    }
}

/// If `module` is an expert's, returns a target that matches it in every expert of its layer.
fn expert_pattern(module: &str) -> Option<String> {
    let (experts, matrix) = around_expert_number(module)?;
    Some(format!(r"re:{}\.\d+\.{matrix}$", experts.replace('.', r"\.")))
}

/// A matrix's format, its group size unless that is a whole row, and its layout.
type Scheme = (Format, Option<usize>, &'static str);

fn scheme(plan: &Plan, dense: &Dense, in_block: bool) -> Option<Scheme> {
    let coding = plan.stored(dense)?;
    Some((coding.format, Some(coding.group).filter(|&group| group < dense.columns), layout(coding.format, in_block)))
}

/// `transformers` decodes all experts by one scheme, and may not notice that it is the wrong one.
pub fn note_of_unalike_experts(source: &Checkpoint, plan: &Plan) -> Option<String> {
    let experts = source.network().matrices().filter(|dense| around_expert_number(&dense.module).is_some());
    (BTreeSet::from_iter(experts.map(|dense| scheme(plan, dense, true))).len() > 1)
        .then(|| "its experts differ in format or group size, so transformers would misread this artifact".into())
}

fn quantization_config(source: &Checkpoint, plan: &Plan) -> Value {
    let mut named = Vec::new();
    for (stack, in_block) in source.network().stacks() {
        let scheme = |dense| scheme(plan, dense, in_block);
        // A large mixture has tens of thousands of matrices, so a layer's experts share a pattern if they are alike.
        let are_alike = stack.iter().all(|dense| scheme(dense) == scheme(stack[0]));
        let mut seen = BTreeSet::new();
        for dense in stack {
            let target = expert_pattern(&dense.module).filter(|_| are_alike).unwrap_or_else(|| dense.module.clone());
            named.extend(seen.insert(target.clone()).then(|| (target, scheme(dense))));
        }
    }
    named.extend(tied_embedding(source).map(|dense| (HEAD_MODULE.to_owned(), scheme(plan, dense, false))));
    let (mut targets, mut ignore) = (BTreeMap::<_, Vec<String>>::new(), Vec::new());
    for (target, scheme) in named {
        scheme.map_or(&mut ignore, |scheme| targets.entry(scheme).or_default()).push(target);
    }
    let layouts: BTreeSet<_> = targets.keys().map(|&(.., layout)| layout).collect();
    let group = |(index, ((format, group, layout), targets)): (usize, (Scheme, _))| {
        let weights = json!({
            "type": if format == Format::Fp8 { "float" } else { "int" },
            "num_bits": format.bits(),
            "symmetric": true,
            "strategy": if group.is_some() { "group" } else { "channel" },
            "group_size": group,
        });
        (format!("group_{index}"), json!({"format": layout, "weights": weights, "targets": targets}))
    };
    json!({
        "quant_method": QUANTIZATION_METHOD,
        "quantization_status": "compressed",
        "format": layouts.first().filter(|_| layouts.len() == 1).unwrap_or(&"mixed-precision"),
        "config_groups": targets.into_iter().enumerate().map(group).collect::<Map<_, _>>(),
        "ignore": ignore,
        ROUNDED_ON_LOAD: plan.rounded_on_load,
    })
}
