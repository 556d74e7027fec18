version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # Standard methods return the resource itself, as Google's API guide has it.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_RESPONSE_STANDARD_NAME
  ignore_only:
    # StreamChat takes the very request that Chat does.
    RPC_REQUEST_STANDARD_NAME:
      - protos/gauntlet/v1/inference.proto
breaking:
  use:
    - FILE
