# The flake's outputs on the stub, and the units that its NixOS module makes of some settings, given as JSON.
{ settings }:
let
  pkgs = import ./stub { system = "x86_64-linux"; };
  flake = (import ../../flake.nix).outputs {
    self = flake;
    nixpkgs = { inherit (pkgs) lib; outPath = toString ./stub; };
  };
  defaults = builtins.mapAttrs (_: option: option.default or (defaults option));
  module = flake.nixosModules.default {
    inherit pkgs;
    inherit (pkgs) lib;
    config.services.gauntlet = defaults module.options.services.gauntlet // builtins.fromJSON settings;
  };
in
{
  inherit (flake) apps checks devShells packages;
  inherit (module) config;
}
