# The platform on one NixOS machine, with a unit for each service.
flake:
{ config, lib, pkgs, ... }:
let
  inherit (lib) mkOption types;
  settings = config.services.gauntlet;
  packages = flake.packages.${pkgs.stdenv.hostPlatform.system};
  ports = { gateway = 7070; intake = 7071; quantizer = 7072; deployer = 7073; stress = 7074; ranking = 7075; campaigns = 7076; builder = 7077; };

  host = service: if service == "gateway" then settings.gatewayHost else "127.0.0.1";
  address = service: "${host service}:${toString settings.ports.${service}}";
  services = if settings.engineTrack then ports else removeAttrs ports [ "builder" "campaigns" ];
  upstreams = lib.mapAttrs' (service: _: lib.nameValuePair "GAUNTLET_${lib.toUpper service}" (address service)) services;
  cuda = lib.makeLibraryPath (with pkgs.cudaPackages_12; [ cuda_nvrtc libcublas ]);

  unit =
    service:
    let
      usesGpu = settings.gpu && service == "deployer";
      # Bubblewrap makes namespaces, and cannot mount /proc while any part of ours is hidden.
      isConfined = !(settings.engineTrack && builtins.elem service [ "builder" "stress" ]);
    in
    {
      description = "Gauntlet's ${service}";
      wantedBy = [ "multi-user.target" ];
      # Services wait for one another by themselves.
      after = [ "network.target" ];
      path = (import ./project.nix).toolsOf pkgs service;
      environment =
        upstreams
        // {
          GAUNTLET_LISTEN = address service;
          GAUNTLET_DATA = "/var/lib/gauntlet";
          GAUNTLET_DEVICE = if settings.gpu then "cuda" else "cpu";
          GAUNTLET_REPLICA_PROGRAM = lib.getExe packages.inference;
          HOME = "/var/lib/gauntlet";
        }
        // lib.optionalAttrs usesGpu { LD_LIBRARY_PATH = "${cuda}:/run/opengl-driver/lib"; }
        // settings.environment;
      serviceConfig = {
        ExecStart = lib.getExe packages.${service};
        EnvironmentFile = settings.environmentFiles;
        Restart = "always";
        RestartSec = 1;
        # Only the deployer is told to stop, and it lets its replicas finish their requests.
        KillMode = "mixed";
        # A replica that runs out of memory is replaced, and takes no other with it.
        OOMPolicy = "continue";
        User = "gauntlet";
        Group = "gauntlet";
        StateDirectory = "gauntlet";
        StateDirectoryMode = "0700";
        UMask = "0077";

        CapabilityBoundingSet = "";
        LockPersonality = true;
        # NVIDIA's driver compiles code at run time.
        MemoryDenyWriteExecute = isConfined && !usesGpu;
        NoNewPrivileges = true;
        PrivateDevices = !(usesGpu || settings.gpu && !isConfined);
        PrivateTmp = true;
        ProtectControlGroups = true;
        ProtectHome = true;
        ProtectHostname = isConfined;
        ProtectKernelLogs = isConfined;
        ProtectKernelModules = true;
        ProtectKernelTunables = isConfined;
        ProtectProc = "invisible";
        ProtectSystem = "strict";
        RestrictAddressFamilies = [ "AF_INET" "AF_INET6" "AF_UNIX" ] ++ (if isConfined then [ ] else [ "AF_NETLINK" ]);
        RestrictNamespaces = isConfined;
        RestrictRealtime = true;
        RestrictSUIDSGID = true;
        SystemCallArchitectures = "native";
        SystemCallErrorNumber = "EPERM";
        SystemCallFilter = [ "@system-service" ] ++ (if isConfined then [ "~@privileged" ] else [ "@mount" "sethostname" ]);
      };
    };
in
{
  options.services.gauntlet = {
    enable = lib.mkEnableOption "Gauntlet";
    gpu = lib.mkEnableOption "replicas on this machine's NVIDIA GPUs";
    engineTrack = lib.mkEnableOption "the engine track, whose builder and racer run entrants' code in sandboxes";
    gatewayHost = mkOption {
      type = types.str;
      default = "127.0.0.1";
      description = "Where the gateway listens. Beyond loopback it needs keys, and `GAUNTLET_SERVICE_TOKEN`.";
    };
    ports = builtins.mapAttrs (
      service: default:
      mkOption {
        inherit default;
        type = types.port;
        description = "The port of the ${service}.";
      }
    ) ports;
    environment = mkOption {
      type = types.attrsOf types.str;
      default = { };
      example.GAUNTLET_QUOTA = "5";
      description = "Settings, by the variables that each service's `--help` lists.";
    };
    environmentFiles = mkOption {
      type = types.listOf types.str;
      default = [ ];
      description = "Files with the variables that must stay out of the Nix store, such as `HF_TOKEN` and `GAUNTLET_DATABASE_URL`.";
    };
  };

  config = lib.mkIf settings.enable {
    environment.systemPackages = [ packages.gauntlet ];
    systemd.services = lib.mapAttrs' (service: _: lib.nameValuePair "gauntlet-${service}" (unit service)) services;
    users.groups.gauntlet = { };
    users.users.gauntlet = {
      isSystemUser = true;
      group = "gauntlet";
    };
  };
}
