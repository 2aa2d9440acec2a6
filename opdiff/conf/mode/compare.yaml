# @package _global_
mode: compare
dump: true
