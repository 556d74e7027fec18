# Stands in for nixpkgs, with only what the flake uses. It shows that our own logic evaluates, not that nixpkgs agrees.
{ system, ... }:
let
  inherit (builtins) attrNames concatStringsSep listToAttrs;
  fake = name: attributes: derivation ({ inherit name system; builder = "/nothing"; } // attributes);
  fakes = names: lib.genAttrs names (name: fake name { });
  letters = text: builtins.genList (index: builtins.substring index 1 text) (builtins.stringLength text);

  lib = rec {
    nameValuePair = name: value: { inherit name value; };
    genAttrs = names: make: listToAttrs (map (name: nameValuePair name (make name)) names);
    mapAttrs' = make: set: listToAttrs (map (name: make name set.${name}) (attrNames set));
    optionalAttrs = wanted: set: if wanted then set else { };
    toUpper = builtins.replaceStrings (letters "abcdefghijklmnopqrstuvwxyz") (letters "ABCDEFGHIJKLMNOPQRSTUVWXYZ");
    getExe = package: "${package}/bin/${package.meta.mainProgram}";
    getLib = package: package;
    makeLibraryPath = packages: concatStringsSep ":" (map (package: "${package}/lib") packages);
    makeBinPath = packages: concatStringsSep ":" (map (package: "${package}/bin") packages);
    mkIf = optionalAttrs;
    mkOption = option: option;
    mkEnableOption = _: { default = false; };
    types = { port = null; str = null; attrsOf = _: null; listOf = _: null; };
  };
in
fakes [ "bubblewrap" "buf" "cacert" "cargo" "clippy" "coreutils" "deadnix" "gitMinimal" "grpcurl" "ruff" "rustc" "rustfmt" "skopeo" "statix" ]
// {
  inherit lib;
  stdenv.hostPlatform = { inherit system; };
  go.GOARCH = "amd64";
  prometheus = fakes [ "cli" ];
  cudaPackages_12 = fakes [ "cuda_nvrtc" "libcublas" ];
  closureInfo = { rootPaths }: fake "closure" { inherit rootPaths; };
  mkShell = { packages }: fake "shell" { inherit packages; };
  runCommand = name: { meta ? { }, nativeBuildInputs ? [ ] }: script: fake name { inherit nativeBuildInputs script; } // { inherit meta; };
  rustPlatform.buildRustPackage =
    { pname, version, src, cargoLock, buildType, cargoBuildFlags, doCheck }:
    fake "${pname}-${version}" { inherit src buildType cargoBuildFlags doCheck; inherit (cargoLock) lockFile; };
}
