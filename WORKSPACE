workspace(name = "ferry")

load("//third_party:offline.bzl", "offline_stand_ins")

offline_stand_ins()

load("//third_party:deps.bzl", "ferry_dependencies")

ferry_dependencies()

load("//third_party:development.bzl", "development_dependencies")

development_dependencies()
