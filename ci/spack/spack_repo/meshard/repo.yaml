repo:
  namespace: meshard
  api: v2.0
