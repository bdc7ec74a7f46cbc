package weir

import (
	"crypto/sha256"
	"encoding/hex"
	"net/http"
	"slices"
	"strings"
)

// ByHost names a request by the host in its URL, in lower case and without a
// trailing dot or its scheme's default port. It is the default [Config.Key].
func ByHost(req *http.Request) string {
	if isPlainHost(req.URL.Host) {
		return req.URL.Host
	}
	host := strings.ToLower(req.URL.Host)
	name, port := host, ""
	if i := strings.LastIndexByte(host, ':'); i >= 0 && !strings.HasSuffix(host, "]") {
		name, port = host[:i], host[i:]
	}
	if scheme := req.URL.Scheme; port == ":" || port == ":443" && scheme == "https" || port == ":80" && scheme == "http" {
		port = ""
	}
	name = strings.TrimSuffix(name, ".")
	if len(name)+len(port) == len(host) {
		return host // spares an allocation
	}
	return name + port
}

// isPlainHost reports whether host is a name in lower case with nothing to trim.
func isPlainHost(host string) bool {
	for i := range len(host) {
		c := host[i]
		if plain := 'a' <= c && c <= 'z' || '0' <= c && c <= '9' || c == '.' || c == '-'; !plain {
			return false
		}
	}
	return !strings.HasSuffix(host, ".")
}

// ByHeader returns a [Config.Key] or [Config.Partition] that names a request by
// a digest of the given header, so that an API key is neither shown nor stored.
// Requests without the header share the name "".
//
// The header must be set by the time weir sees the request, not by Config.Base.
func ByHeader(name string) func(*http.Request) string {
	name = http.CanonicalHeaderKey(strings.TrimSpace(name))
	return func(req *http.Request) string {
		value := strings.Join(headerValues(req.Header, name), "\n")
		if value == "" {
			return ""
		}
		sum := sha256.Sum256([]byte(value))
		return hex.EncodeToString(sum[:8])
	}
}

// headerValues also finds a header that was put in the map in another case.
func headerValues(h http.Header, canonical string) []string {
	if values, ok := h[canonical]; ok {
		return values
	}
	for name, values := range h {
		if strings.EqualFold(name, canonical) {
			return values
		}
	}
	return nil
}

// ByTenant names a request by the tenant from [WithTenant], or "" if it has
// none. Used as a [Config.Key], it makes tenants' names visible as keys are.
func ByTenant(req *http.Request) string { return optionsOf(req.Context()).tenant }

// Combine returns a [Config.Key] or [Config.Partition] that joins the names
// from its parts with "|". Two requests share a name only if they agree in
// every part.
func Combine(parts ...func(*http.Request) string) func(*http.Request) string {
	parts = slices.Clone(parts)
	escaper := strings.NewReplacer(`\`, `\\`, `|`, `\|`)
	return func(req *http.Request) string {
		var b strings.Builder
		for i, part := range parts {
			if i > 0 {
				b.WriteByte('|')
			}
			b.WriteString(escaper.Replace(part(req)))
		}
		return b.String()
	}
}
