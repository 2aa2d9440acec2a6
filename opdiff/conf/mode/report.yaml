# @package _global_
mode: report
dump: false
