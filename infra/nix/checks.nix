# Those of `.ci/run` that need no network.
pkgs:
let
  check =
    name: nativeBuildInputs: command:
    pkgs.runCommand "gauntlet-check-${name}" { inherit nativeBuildInputs; } ''
      export HOME=$TMPDIR
      cd ${(import ./project.nix).lintedSource}
      ${command}
      touch $out
    '';
in
with pkgs;
{
  format = check "format" [ cargo rustfmt ] "cargo fmt --all --check";
  protos = check "protos" [ buf ] "buf lint";
  nix = check "nix" [ deadnix statix ] "statix check; deadnix --fail";
  alerts = check "alerts" [ prometheus.cli ] "promtool test rules infra/monitoring/alerts_test.yml";
}
