package main

import (
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"unicode/utf8"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/weirtest"
)

func demoTrial(t *testing.T, name string) (*trial, *weirtest.API) {
	t.Helper()
	api, err := newDemoAPI()
	if err != nil {
		t.Fatal(err)
	}
	tr := newTrial(name, api)
	tr.url = "http://api.test/"
	return tr, api
}

func throughWeir(t *testing.T, tr *trial) {
	t.Helper()
	transport, err := weir.New(weir.Config{Base: tr, Limits: []quota.Limit{quota.PerSecond(demoRate)}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { transport.Close() })
	tr.client.Transport = transport
}

func TestTimelineShowsWhatTheAPISaw(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		plain, plainAPI := demoTrial(t, "plain")
		paced, pacedAPI := demoTrial(t, "weir")
		throughWeir(t, paced)
		var out strings.Builder
		screen{w: &out}.show(t.Context(), 100, plain, paced)

		var shown [2]weirtest.Tally
		for line := range strings.Lines(out.String()) {
			if utf8.RuneCountInString(line) > 80 {
				t.Errorf("line is wider than 80 columns: %s", line)
			}
			for i, column := range strings.Split(line, "│")[1:] {
				shown[i].Accepted += int64(strings.Count(column, marks[accepted].text))
				shown[i].Refused += int64(strings.Count(column, marks[refused].text))
			}
		}
		if saw := [2]weirtest.Tally{plainAPI.Tally(), pacedAPI.Tally()}; shown != saw {
			t.Errorf("the timeline shows %+v, but the APIs saw %+v:\n%s", shown, saw, &out)
		}
		if shown[0].Refused < 50 || shown[1] != (weirtest.Tally{Accepted: 100}) {
			t.Errorf("want most plain calls refused and all of weir's accepted:\n%s", &out)
		}
	})
}

func TestFailuresDoNotQuoteTheURL(t *testing.T) {
	for want, handler := range map[string]http.HandlerFunc{
		"404 Not Found":     http.NotFound,
		"connection closed": func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		"no valid reply": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Location", "://"+r.URL.RequestURI())
			w.WriteHeader(http.StatusFound)
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			api, err := weirtest.New(weirtest.Config{Handler: handler})
			if err != nil {
				t.Fatal(err)
			}
			tr := newTrial("weir", api)
			tr.url = "http://s3cret:s3cret@api.test/s3cret?key=s3cret"
			throughWeir(t, tr)
			var out strings.Builder
			screen{w: &out}.show(t.Context(), 1, tr)
			if got := out.String(); !strings.Contains(got, want) || strings.Contains(got, "s3cret") {
				t.Errorf("want %q and no secret in:\n%s", want, got)
			}
		})
	}
}

func TestBadFlagsAreNamed(t *testing.T) {
	for args, want := range map[string]string{
		"-n 0":                          "-n is 0",
		"-n 10001":                      "-n is 10001",
		"-limit 100":                    "-limit: ",
		"-url api.test/s3cret":          "-url must",
		"-url ftp://api.test/s3cret":    "-url must",
		"-url http://api.test:s3cret/%": "-url must",
		"http://api.test/s3cret":        "unexpected argument",
	} {
		_, err := parseFlags(strings.Fields(args))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%s: got %v, want an error with %q and no secret", args, err, want)
		}
	}
}
