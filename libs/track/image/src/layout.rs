//! An OCI image layout that holds one image. Its layers are not compressed, so no compressor's version can change
//! its digest. Each layer is a hard link into a folder that all layouts share, so it is on disk only once.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const BLOBS: &str = "blobs/sha256";
const MEDIA: &str = "application/vnd.oci.image";

pub fn digits(digest: &str) -> anyhow::Result<&str> {
    let digits =
        digest.strip_prefix("sha256:").filter(|it| it.len() == 64 && it.bytes().all(|byte| byte.is_ascii_hexdigit()));
    digits.with_context(|| format!("{digest:.100} is not an image's digest"))
}

pub fn digest_of(path: &Path) -> io::Result<String> {
    let (mut file, mut hasher) = (BufReader::with_capacity(1 << 20, File::open(path)?), Sha256::new());
    while let count @ 1.. = file.fill_buf()?.len() {
        hasher.update(file.buffer());
        file.consume(count);
    }
    Ok(format!("sha256:{}", hex::encode(hasher.finalize())))
}

/// Returns the image's digest.
pub fn write(folder: &Path, shared: &Path, layers: &[PathBuf], command: &[String]) -> anyhow::Result<String> {
    fs::create_dir_all(folder.join(BLOBS))?;
    let describe = |file: &Path, kind: &str| {
        let (digest, size) = (digest_of(file)?, fs::metadata(file)?.len());
        let blob = folder.join(BLOBS).join(digits(&digest)?);
        if !blob.exists() && fs::hard_link(shared.join(digits(&digest)?), &blob).is_err() {
            fs::copy(file, &blob)?;
            File::open(&blob)?.sync_all()?;
        }
        anyhow::Ok(json!({"mediaType": format!("{MEDIA}.{kind}"), "digest": digest, "size": size}))
    };
    let store_json = |kind, value: Value| {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, value.to_string())?;
        fs::set_permissions(&file, fs::Permissions::from_mode(0o644))?;
        describe(file.path(), kind)
    };

    let layers = layers.iter().map(|layer| describe(layer, "layer.v1.tar")).collect::<Result<Vec<_>, _>>()?;
    let config = json!({
        "os": "linux",
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "config": {"User": "65532:65532", "Entrypoint": command, "WorkingDir": crate::ENGINE},
        "rootfs": {"type": "layers", "diff_ids": Vec::from_iter(layers.iter().map(|layer| &layer["digest"]))},
    });
    let (config, kind) = (store_json("config.v1+json", config)?, "manifest.v1+json");
    let manifest = store_json(
        kind,
        json!({"schemaVersion": 2, "mediaType": format!("{MEDIA}.{kind}"), "config": config, "layers": layers}),
    )?;
    fs::write(folder.join("index.json"), json!({"schemaVersion": 2, "manifests": [&manifest]}).to_string())?;
    fs::write(folder.join("oci-layout"), json!({"imageLayoutVersion": "1.0.0"}).to_string())?;
    Ok(manifest["digest"].as_str().unwrap_or_default().to_owned())
}

/// Opens a part of an image, after checking it against its digest.
pub fn open(folder: &Path, digest: &str) -> anyhow::Result<BufReader<File>> {
    let path = folder.join(BLOBS).join(digits(digest)?);
    ensure!(digest_of(&path)? == digest, "the image's part {digest} is damaged");
    Ok(BufReader::new(File::open(path)?))
}

/// The digests of an image's layers, from the lowest up.
pub fn layers(folder: &Path, digest: &str) -> anyhow::Result<Vec<String>> {
    let manifest: Value = serde_json::from_reader(open(folder, digest)?)?;
    let layers = manifest["layers"].as_array().into_iter().flatten();
    Ok(layers.map(|layer| layer["digest"].as_str().unwrap_or_default().to_owned()).collect())
}

/// Links the shared ones among `layers` into a layout that is about to be downloaded.
pub fn borrow(folder: &Path, shared: &Path, layers: &[String]) -> anyhow::Result<()> {
    fs::create_dir_all(folder.join(BLOBS))?;
    for layer in layers {
        // A layer that cannot be linked is downloaded.
        _ = fs::hard_link(shared.join(digits(layer)?), folder.join(BLOBS).join(digits(layer)?));
    }
    Ok(())
}

/// Offers an image's layers to other layouts.
pub fn share(folder: &Path, shared: &Path, digest: &str) -> anyhow::Result<()> {
    fs::create_dir_all(shared)?;
    for layer in layers(folder, digest)? {
        // It may be there already.
        _ = fs::hard_link(folder.join(BLOBS).join(digits(&layer)?), shared.join(digits(&layer)?));
    }
    Ok(())
}
