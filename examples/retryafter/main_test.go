package main

import (
	"testing"
	"testing/synctest"

	"github.com/weir/weir/weirtest"
)

func TestOneRefusalHoldsEveryCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api, err := spentAPI()
		if err != nil {
			t.Fatal(err)
		}
		if err := run(api, "http://api.test/"); err != nil {
			t.Fatal(err)
		}
		if got, want := api.Tally(), (weirtest.Tally{Accepted: callers, Refused: 1}); got != want {
			t.Errorf("the server saw %+v, want %+v", got, want)
		}
	})
}
