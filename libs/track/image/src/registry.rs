//! A registry of images, through the `skopeo` program.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, ensure};
use serde_json::Value;
use tokio::process::Command;

use crate::layout::digits;

#[derive(Clone)]
pub struct Registry {
    /// As in `docker://HOST/PREFIX`.
    prefix: String,
    has_tls: bool,
}

impl Registry {
    pub fn new(url: &str) -> Self {
        let host = url.trim_start_matches("http://").trim_start_matches("https://").trim_end_matches('/');
        Self { prefix: format!("docker://{host}"), has_tls: !url.starts_with("http://") }
    }

    pub fn location(&self, repository: &str, digest: &str) -> String {
        format!("{}/{repository}@{digest}", self.prefix)
    }

    pub async fn push(&self, layout: &Path, repository: &str, digest: &str) -> anyhow::Result<()> {
        // A registry may delete an image that has no tag.
        self.copy(&format!("oci:{}", layout.display()), &format!("{}/{repository}:{}", self.prefix, digits(digest)?))
            .await
    }

    /// Downloads only the layers that `layout` lacks.
    pub async fn pull(&self, repository: &str, digest: &str, layout: &Path) -> anyhow::Result<()> {
        self.copy(&self.location(repository, digest), &format!("oci:{}", layout.display())).await
    }

    pub async fn delete(&self, repository: &str, digest: &str) -> anyhow::Result<()> {
        let verify = format!("--tls-verify={}", self.has_tls);
        let listed = skopeo(&["list-tags", &verify, &format!("{}/{repository}", self.prefix)]).await?;
        let tags = serde_json::from_slice::<Value>(&listed)?["Tags"].take();
        if tags.as_array().is_some_and(|tags| tags.iter().any(|tag| tag.as_str() == digits(digest).ok())) {
            skopeo(&["delete", &verify, &self.location(repository, digest)]).await?;
        }
        Ok(())
    }

    async fn copy(&self, from: &str, to: &str) -> anyhow::Result<()> {
        let [source, destination] = ["src", "dest"].map(|end| format!("--{end}-tls-verify={}", self.has_tls));
        skopeo(&["copy", "--quiet", "--preserve-digests", &source, &destination, from, to]).await.map(drop)
    }
}

async fn skopeo(arguments: &[&str]) -> anyhow::Result<Vec<u8>> {
    // `--insecure-policy` skips only the signature check, which is not needed for images that are pinned by digest.
    let mut skopeo = Command::new("skopeo");
    skopeo.args(["--insecure-policy", "--command-timeout=30m"]).args(arguments);
    let output = skopeo.stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.context("--registry needs skopeo, as from `apt install skopeo`")?;
    ensure!(output.status.success(), "the registry failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(output.stdout)
}
