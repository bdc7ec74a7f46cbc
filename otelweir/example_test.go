package otelweir_test

import (
	"log"
	"net/http"

	"github.com/weir/weir"
	"github.com/weir/weir/otelweir"
)

func Example() {
	observer, err := otelweir.New(otelweir.Config{})
	if err != nil {
		log.Fatal(err)
	}
	transport, err := weir.New(weir.Config{OnEvent: observer.OnEvent})
	if err != nil {
		log.Fatal(err)
	}
	gauges, err := observer.Watch(transport)
	if err != nil {
		log.Fatal(err)
	}
	defer transport.Close()
	defer func() { _ = gauges.Unregister() }()

	client := &http.Client{Transport: transport}
	_ = client // its calls are now measured
}
