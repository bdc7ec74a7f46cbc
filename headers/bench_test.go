package headers_test

import (
	"net/http"
	"testing"

	"github.com/weir/weir/headers"
)

// ordinary is 17 headers, Date among them, that say nothing about rate limits.
const ordinary = `
	Access-Control-Allow-Origin: *
	Access-Control-Expose-Headers: ETag, Link, Retry-After, X-RateLimit-Limit
	Cache-Control: private, max-age=60
	Content-Length: 1234
	Content-Security-Policy: default-src 'none'
	Content-Type: application/json; charset=utf-8
	Etag: "0a1b2c"
	Last-Modified: Fri, 31 Dec 1999 10:00:00 GMT
	Referrer-Policy: no-referrer
	Server: nginx
	Strict-Transport-Security: max-age=31536000
	Vary: Accept
	X-Cache: MISS
	X-Content-Type-Options: nosniff
	X-Frame-Options: deny
	X-Request-Id: 7f3a
	Date: Sat, 01 Jan 2000 00:00:00 GMT
`

var typical = []struct {
	name   string
	resp   *http.Response
	body   string
	allocs float64
}{
	{"none", response(200, ordinary), "", 0},
	{"trio", response(200, ordinary+`
		X-Ratelimit-Limit: 5000
		X-Ratelimit-Remaining: 4310
		X-Ratelimit-Reset: 946686000`), "", 1},
	{"ietf", response(200, ordinary+`
		Ratelimit: "std";r=212;t=33
		Ratelimit-Policy: "std";q=300;w=60`), "", 1},
	{"tokens", response(200, ordinary+`
		X-Ratelimit-Limit-Requests: 200
		X-Ratelimit-Remaining-Requests: 170
		X-Ratelimit-Reset-Requests: 9s
		X-Ratelimit-Limit-Tokens: 40000
		X-Ratelimit-Remaining-Tokens: 30000
		X-Ratelimit-Reset-Tokens: 1m15s`), "", 1},
	{"refusal", response(429, ordinary+"Retry-After: 3"), `{"error":{"code":"rate_limited","message":"Please slow down."}}`, 0},
}

func TestAllocations(t *testing.T) {
	for _, c := range typical {
		body := []byte(c.body)
		if got := testing.AllocsPerRun(20, func() { headers.Parse(c.resp, body, now) }); got > c.allocs {
			t.Errorf("%s: %v allocations, want at most %v", c.name, got, c.allocs)
		}
	}
}

func BenchmarkParse(b *testing.B) {
	for _, c := range typical {
		b.Run(c.name, func(b *testing.B) {
			body := []byte(c.body)
			b.ReportAllocs()
			for b.Loop() {
				headers.Parse(c.resp, body, now)
			}
		})
	}
}

// BenchmarkRange is the floor under BenchmarkParse/trio: the cost of visiting
// each header and doing nothing with it.
func BenchmarkRange(b *testing.B) {
	h := typical[1].resp.Header
	for b.Loop() {
		for key := range h {
			if key == "" {
				b.Fatal("empty key")
			}
		}
	}
}
