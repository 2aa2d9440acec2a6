# @package _global_
mode: lowering
dump: false
