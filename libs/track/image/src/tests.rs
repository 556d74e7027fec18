use std::os::unix::fs::{MetadataExt, symlink};

use super::*;

fn write(folder: &Path, files: &[(&str, &str)]) {
    for (name, text) in files {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match text.strip_prefix("-> ") {
            Some(target) => symlink(target, path).unwrap(),
            None => fs::write(path, text).unwrap(),
        }
    }
}

fn pack(tree: &Path, base: Option<&Path>) -> PathBuf {
    let file = tree.with_extension("tar");
    let mut layer = Layer::create(&file, u64::MAX).unwrap();
    layer.add(tree, Path::new("engine"), base).unwrap();
    layer.finish().unwrap();
    file
}

#[tokio::test]
async fn an_entry_stores_only_its_changes_and_unpacks_whole() {
    let folder = tempfile::tempdir().unwrap();
    let [base, entry, outside] = ["base", "entry", "outside"].map(|name| folder.path().join(name));
    let (large, link) = ("a".repeat(1 << 20), format!("-> {}", outside.display()));
    write(&outside, &[("kept", "1")]);
    write(&base, &[("large", &large), ("changed", "1"), ("gone/file", "1"), ("folder/file", "1"), ("link", &link)]);
    write(&entry, &[("large", &large), ("changed", "2"), ("new", "3"), ("folder", "4"), ("link/kept", "1")]);
    let layers = vec![pack(&base, None), pack(&entry, Some(&base))];
    assert!(fs::metadata(&layers[1]).unwrap().len() < 10_000);

    let images = Args { registry: None }.open(folder.path()).unwrap();
    let first = images.push("a", layers[..1].into(), Vec::new()).await.unwrap().digest;
    let second = images.push("a", layers, Vec::new()).await.unwrap().digest;
    let links = || Vec::from_iter(fs::read_dir(images.shared()).unwrap().map(|it| it.unwrap().metadata().unwrap()));
    assert_eq!(links().iter().find(|layer| layer.len() > 1 << 20).unwrap().nlink(), 3);

    let mut roots = images.roots("a").unwrap();
    let unpacked = [roots.unpack(&first).await.unwrap(), roots.unpack(&second).await.unwrap()];
    for (root, tree) in unpacked.iter().zip([&base, &entry]) {
        let mut diff = std::process::Command::new("diff");
        assert!(diff.args(["-r", "--no-dereference"]).arg(root.join("engine")).arg(tree).status().unwrap().success());
    }
    assert_eq!(fs::metadata(unpacked[1].join("engine/large")).unwrap().nlink(), 2);
    assert!(outside.join("kept").exists());

    images.delete("a", &first).await.unwrap();
    assert!(images.roots("a").unwrap().unpack(&second).await.unwrap().join("engine/large").exists());
    for _ in 0..2 {
        images.delete("a", &second).await.unwrap();
    }
    assert!(links().is_empty());
}
