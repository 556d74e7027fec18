//! The files beside an artifact's weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::Path;

use gauntlet_checkpoint::{
    CONFIG_FILE, Checkpoint, Format, HEAD_FILE, HEAD_MODULE, QUANTIZATION_CONFIG, QUANTIZATION_METHOD, SUPPORT_FILES,
    WEIGHTS_FIELD,
};
use serde_json::{Map, Value, json};

use crate::Error;
use crate::plan::Plan;
use crate::writer::tied_embedding;

pub fn write_support_files(folder: &Path, source: &Checkpoint, plan: &Plan) -> Result<(), Error> {
    for file in SUPPORT_FILES.iter().filter(|file| source.folder().join(file).is_file()) {
        // Unlike `fs::copy`, this does not copy a read-only file's permissions.
        io::copy(&mut File::open(source.folder().join(file))?, &mut File::create(folder.join(file))?)?;
    }
    if let Some(head) = source.trained_head() {
        fs::write(folder.join(HEAD_FILE), head.file())?;
    }
    let mut config = source.listing().config()?;
    config.as_object_mut().and_then(|fields| fields.shift_remove(WEIGHTS_FIELD));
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

fn layout(format: Format) -> &'static str {
    match format {
        Format::Int4 => "pack-quantized",
        Format::Int8 => "naive-quantized",
        Format::Fp8 => "float-quantized",
    }
}

fn quantization_config(source: &Checkpoint, plan: &Plan) -> Value {
    let (mut targets, mut ignore) = (BTreeMap::<_, Vec<&str>>::new(), Vec::new());
    let own = source.network().matrices().map(|dense| (dense.module.as_str(), dense));
    for (module, dense) in own.chain(tied_embedding(source).map(|dense| (HEAD_MODULE, dense))) {
        match plan.codings.get(&dense.module) {
            Some(coding) => {
                let group = Some(coding.group).filter(|&group| group < dense.columns);
                targets.entry((coding.format, group)).or_default().push(module);
            }
            None => ignore.push(module),
        }
    }
    let layouts: BTreeSet<_> = targets.keys().map(|(format, _)| layout(*format)).collect();
    let group = |(index, ((format, group), targets)): (usize, ((Format, Option<usize>), _))| {
        let weights = json!({
            "type": if format == Format::Fp8 { "float" } else { "int" },
            "num_bits": format.bits(),
            "symmetric": true,
            "strategy": if group.is_some() { "group" } else { "channel" },
            "group_size": group,
        });
        (format!("group_{index}"), json!({"format": layout(format), "weights": weights, "targets": targets}))
    };
    json!({
        "quant_method": QUANTIZATION_METHOD,
        "quantization_status": "compressed",
        "format": layouts.first().filter(|_| layouts.len() == 1).unwrap_or(&"mixed-precision"),
        "config_groups": targets.into_iter().enumerate().map(group).collect::<Map<_, _>>(),
        "ignore": ignore,
    })
}
