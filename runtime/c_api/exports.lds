FERRY_1 {
  global: Ferry*;
  local: *;
};
