//! Packs a built tree into the layers of its image.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use gauntlet_image::{ENGINE, Layer};
use gauntlet_proto::v1::EngineSpec;

use crate::tree::{Tree, run_script};

const LDD_SECONDS: u32 = 120;

/// Adds the build's outputs to `layer`, or only how they differ from the `baseline`'s. An error here counts as the
/// build's fault, unless the disk is full.
pub fn outputs(source: &Path, baseline: Option<&Path>, engine: &EngineSpec, mut layer: Layer) -> anyhow::Result<Layer> {
    for output in &engine.outputs {
        // The build may have replaced any folder on this path, even `source`, with a symlink to anywhere.
        let path = source.join(output);
        let mut folders = path.ancestors().skip(1).take_while(|folder| folder.starts_with(source));
        ensure!(!folders.any(Path::is_symlink), "{output} lies behind a link");
        ensure!(path.symlink_metadata().is_ok(), "the build made no {output}");
        let name = Path::new(ENGINE.trim_start_matches('/')).join(output);
        layer.add(&path, &name, baseline.map(|source| source.join(output)).as_deref())?;
    }
    Ok(layer)
}

/// Writes a layer of the shared libraries that the baseline's outputs load. Every entry's image gets this layer, so a
/// patch cannot pull in other files from the host.
pub async fn libraries(baseline: &Tree, engine: &EngineSpec, file: &Path) -> anyhow::Result<()> {
    let mut layer = Layer::create(file, u64::MAX)?;
    if !engine.runs_on_toolchains {
        let sandbox = baseline.sandbox(engine)?.variables([("OUTPUTS", engine.outputs.join("\n"))]);
        let script = r#"echo "$OUTPUTS" | while read -r output; do find "./$output" -type f -exec ldd {} + 2>/dev/null || true; done"#;
        let listed = run_script(sandbox, engine, script, LDD_SECONDS).await?.log;
        let is_outside = |word: &&str| word.starts_with('/') && !word.starts_with("/work/");
        for library in BTreeSet::from_iter(listed.split_whitespace().filter(is_outside).map(PathBuf::from)) {
            let real = library.canonicalize().with_context(|| library.display().to_string())?;
            layer.add(&real, library.strip_prefix("/")?, None)?;
        }
    }
    Ok(layer.finish()?)
}
