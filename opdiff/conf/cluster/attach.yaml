name: attach
address: ${oc.env:RAY_ADDRESS,null}
wait: 300
